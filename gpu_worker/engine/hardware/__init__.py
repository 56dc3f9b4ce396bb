"""What this machine has, and copies between the host and a GPU."""
