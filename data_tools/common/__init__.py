"""Errors, files, options, records and array helpers that the other packages share."""
