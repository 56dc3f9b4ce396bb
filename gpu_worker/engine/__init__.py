"""The inference engine, which takes token ids and returns generated token ids or embeddings.

This package imports nothing else from Headrace, so it also runs without the job queue.
"""
