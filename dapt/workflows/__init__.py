"""Jobs and their executor: a training run, cross-validation and comparisons."""
