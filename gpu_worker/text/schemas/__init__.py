"""Turns a request's JSON schema or regex into a grammar rule, and checks finished answers.

`reader` reads a schema of any draft into a graph of `Subschema`s. From that graph, `rewriter`
writes the schema that llguidance enforces, and `validator` checks what the grammar lets through.
"""

from gpu_worker.text.schemas.cache import OutputSchema, SchemaCache
from gpu_worker.text.schemas.patterns import regex_rule

__all__ = ["OutputSchema", "SchemaCache", "regex_rule"]
