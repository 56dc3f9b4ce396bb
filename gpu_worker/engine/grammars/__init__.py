"""Structured output: compiling grammars, and finding which tokens a grammar allows next."""
