"""The adapter, which serves any architecture that transformers has and Headrace has no family for.

transformers' model runs the layers, with the engine's matmuls in place of its linear layers and the
engine's paged attention in place of its own. Importing this package imports transformers.
"""
