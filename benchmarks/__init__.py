"""Speed measurements. Run them from the repository's root, one at a time."""
