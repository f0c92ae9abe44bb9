"""Row layouts, sampling and sequence packing, in NumPy."""
