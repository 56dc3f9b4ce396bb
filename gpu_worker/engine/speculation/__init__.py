"""Speculative decoding: guess the next few tokens cheaply, and check them all in one step.

The model still chooses every token, with the draw that belongs to its seed and position. A guess is
kept only if it is that very token. So guesses change how soon an answer ends, and never its text.
"""
