"""The backends: sets of kernels that share one interface, `base.Backend`."""
