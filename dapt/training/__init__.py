"""`Trainer` and its components."""
