"""Inference, as a `Pipeline` over a `Backend`. It uses no objective, label or loss."""
