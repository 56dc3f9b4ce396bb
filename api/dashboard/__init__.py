"""The web dashboard at `/`. It uses the public API, and has no build step."""
