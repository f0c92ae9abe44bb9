"""Tokens, word boundaries and vocabularies."""
