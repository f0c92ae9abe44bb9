"""Metrics and decoders, in NumPy. Training, inference and workflows share them."""
