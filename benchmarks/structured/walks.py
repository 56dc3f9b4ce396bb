"""Seeded random walks through a grammar's token masks, and an independent judge of answers."""

import ipaddress
import json
import random
from collections.abc import Iterator
from decimal import Decimal, localcontext
from functools import cache
from typing import Any

import jsonschema
import numpy as np
import regex
from llguidance import LLMatcher, LLTokenizer

from benchmarks.workload import Body
from gpu_worker.engine.grammars.constraint import Constraint, parser_limits
from gpu_worker.engine.grammars.spelling import Speller

_speller_of = cache(Speller)


def compile_rule(rule: str, tokenizer: LLTokenizer) -> LLMatcher:
    return LLMatcher(tokenizer, f"start: {rule}", log_level=0, limits=parser_limits())


def walk(matcher: LLMatcher, tokenizer: LLTokenizer, seed: int, limit: int = 1000) -> str | None:
    """Return a random answer, or None if it does not end. Raise RequestError at a dead end."""
    draws, answer = random.Random(seed), list[int]()
    constraint = Constraint(
        matcher.deep_copy(), _speller_of(tokenizer), frozenset(tokenizer.eos_tokens)
    )
    # A uniform draw would almost never end a string, so half of the draws favour what ends things.
    closers = [tokenizer.eos_token, *(tokenizer.greedy_tokenize(text)[0] for text in '"]},')]
    while len(answer) < limit:
        mask = constraint.allowed_after(answer)
        if error := constraint.error:
            raise error
        allowed = np.unpackbits(np.frombuffer(mask or b"", np.uint8), bitorder="little")
        favoured = [token for token in closers if allowed[token]] if draws.random() < 0.5 else []
        token = draws.choice(favoured) if favoured else int(draws.choice(allowed.nonzero()[0]))
        if token == tokenizer.eos_token:
            return tokenizer.decode_str(answer)
        answer.append(token)
    return None


def is_valid(schema: Body, text: str) -> bool:
    """Judge an answer with jsonschema, which shares no code with the worker's validator."""
    # Decimals keep `multipleOf` exact.
    exact = json.loads(json.dumps(schema), parse_float=Decimal, object_hook=_as_json_schema)
    draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    if "$schema" not in schema and '"items": [' in json.dumps(schema):
        draft = jsonschema.Draft7Validator
    exact.pop("$schema", None)
    judge = jsonschema.validators.extend(draft, {"pattern": _pattern})  # type: ignore[no-untyped-call]
    formats = jsonschema.FormatChecker(())
    # Like pydantic, Headrace takes an IPv6 address with a zone.
    formats.checkers = draft.FORMAT_CHECKER.checkers | {"ipv6": (_is_ipv6, ValueError)}
    with localcontext(prec=10_000):
        value = json.loads(text, parse_float=_number)
        return bool(judge(exact, format_checker=formats).is_valid(value))


def _is_ipv6(value: object) -> bool:
    return not isinstance(value, str) or ipaddress.IPv6Address(value).version == 6


def _number(text: str) -> int | Decimal:
    number = Decimal(text)
    return int(number) if number.adjusted() < 100 and number == int(number) else number


def _pattern(_: Any, pattern: str, value: Any, __: Any) -> Iterator[jsonschema.ValidationError]:
    """Match with the `regex` module, since `re` lacks Unicode properties."""
    if isinstance(value, str) and not regex.search(pattern, value):
        yield jsonschema.ValidationError(pattern)


def _as_json_schema(schema: Body) -> Body:
    """Replace what OpenAPI 3.0 writes differently, which jsonschema does not know."""
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if schema.get(exclusive) is True and bound in schema:
            schema[exclusive] = schema[bound]
    return {"anyOf": [schema, {"type": "null"}]} if schema.get("nullable") is True else schema
