"""Conversions of a saved model: other formats, and new vocabularies."""
