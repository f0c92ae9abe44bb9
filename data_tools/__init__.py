"""Converts input files to token arrays. This package does not import torch."""
