"""Structured output: compiles grammars, and says which tokens a grammar allows next."""
