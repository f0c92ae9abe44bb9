"""The encoder, its heads and their weight files, in PyTorch."""
