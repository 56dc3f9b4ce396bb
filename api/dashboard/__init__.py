"""The page at `/`. It is a client of the public routes, with no build step."""
