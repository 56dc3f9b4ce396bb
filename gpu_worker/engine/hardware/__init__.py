"""Detection of devices, memory and cores, and copies between the host and a GPU."""
