"""The HTTP server of `dapt serve`."""
