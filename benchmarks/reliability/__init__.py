"""What it costs to be safe: resuming, checkpoints, and refusing what is too large."""
