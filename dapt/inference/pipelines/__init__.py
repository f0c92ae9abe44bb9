"""Pipelines convert inputs to rows, and outputs to results."""
