"""Kernels behind one interface, `base.Backend`."""
