"""Punctuation marks, and edits to them."""
