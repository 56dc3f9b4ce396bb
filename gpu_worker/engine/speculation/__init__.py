"""Speculative decoding: propose the next few tokens cheaply, and verify them all in one step.

The model still samples every token, with the random draw that its seed and position determine. A
speculative token is accepted only if it equals the sampled token. So speculative decoding changes
how fast an answer is generated but, apart from floating-point rounding, not its text.
"""
