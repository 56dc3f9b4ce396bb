"""The inference engine: token ids in, token ids out.

This package imports nothing else from Headrace, so it also runs without the job queue.
"""
