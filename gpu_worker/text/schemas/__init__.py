"""Turns a request's JSON schema or regex into a grammar rule, and checks finished answers."""

from gpu_worker.text.schemas.cache import OutputSchema, SchemaCache
from gpu_worker.text.schemas.patterns import regex_rule

__all__ = ["OutputSchema", "SchemaCache", "regex_rule"]
