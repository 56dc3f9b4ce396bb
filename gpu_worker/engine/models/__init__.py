"""Model descriptions, checkpoints and the decoder."""
