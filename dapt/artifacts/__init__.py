"""The files of a model directory, read without torch."""
