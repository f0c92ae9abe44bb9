"""The schemas of recipe and comparison files."""
