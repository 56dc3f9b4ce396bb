"""A runtime runs the jobs that a worker has claimed. `base.py` has the interface."""
