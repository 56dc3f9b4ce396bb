"""The decoder and encoder models, and the loading of their weights."""
