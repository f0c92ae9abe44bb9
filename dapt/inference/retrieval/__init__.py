"""FAQ search: an index of questions, nearest neighbors, a vote among them, and rejection."""

DEFAULT_TOP_K, MAX_TOP_K = 5, 100
