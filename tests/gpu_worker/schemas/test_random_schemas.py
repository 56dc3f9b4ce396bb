"""Seeded schemas that mix every keyword, and generated ones, judged by a second validator."""

import json
import random

import pytest
from llguidance import LLTokenizer

from benchmarks.structured.generated import generated_schemas
from benchmarks.structured.walks import compile_rule, is_valid, walk
from gpu_worker.engine.errors import RequestError
from gpu_worker.text.schemas import SchemaCache

BYTES = LLTokenizer("byte")
NAMES = ["a", "b", "ab", "c"]
NUMBERS = [-2.5, -1, 0, 0.07, 0.1, 0.5, 1, 2, 3, 7, 10, 99.99, 2**53]
PATTERNS = ["^a$", "^(a|b)$", "a", "^[a-c]+$", "^(?!a)", r"^\d{2}$", "b$", "^(?=.*b).{2}$", ".*"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object", "object"]


def random_value(draws, depth=2):
    match draws.randrange(6 if depth else 4):
        case 0:
            return draws.choice([None, True, False])
        case 1 | 2:
            return draws.choice(NUMBERS)
        case 3:
            return draws.choice([*NAMES, "", "12"])
        case 4:
            return [random_value(draws, depth - 1) for _ in range(draws.randrange(3))]
    return {n: random_value(draws, depth - 1) for n in draws.sample(NAMES, draws.randrange(4))}


def random_schema(draws, depth=3, *, may_recur=False):
    if depth == 0 or draws.random() < 0.1:
        leaves = [True, False, {}, *({"type": kind} for kind in TYPES)]
        return draws.choice(leaves + [{"$ref": "#"}] * 2 * may_recur)

    def same():
        return random_schema(draws, depth - 1, may_recur=may_recur)

    def inner():
        return random_schema(draws, depth - 1, may_recur=True)

    def some(items):
        return draws.sample(items, draws.randint(1, 2))

    def each(keywords, make):
        return dict.fromkeys(keywords.split(), make)

    def count():
        return draws.randrange(4)

    numeric = each(
        "minimum maximum exclusiveMinimum exclusiveMaximum", lambda: draws.choice(NUMBERS)
    )
    numeric["multipleOf"] = lambda: draws.choice([0.01, 0.07, 0.25, 0.5, 2, 3, 1000])
    by_type = {
        "integer": numeric,
        "number": numeric,
        "string": each("minLength maxLength", count) | {"pattern": lambda: draws.choice(PATTERNS)},
        "array": each("minItems maxItems", count)
        | each("items contains unevaluatedItems", inner)
        | {"prefixItems": lambda: [inner(), inner()], "uniqueItems": lambda: True},
        "object": each("minProperties maxProperties", count)
        | each("additionalProperties unevaluatedProperties", inner)
        | {
            "properties": lambda: {name: inner() for name in some(NAMES)},
            "patternProperties": lambda: {pattern: inner() for pattern in some(PATTERNS)},
            "required": lambda: some(NAMES),
            "propertyNames": lambda: draws.choice([{"pattern": draws.choice(PATTERNS)}, same()]),
            "dependentRequired": lambda: {draws.choice(NAMES): some(NAMES)},
            "dependentSchemas": lambda: {draws.choice(NAMES): same()},
        },
    }
    general = each("not if then else", same) | each("allOf anyOf oneOf", lambda: [same(), same()])
    general["enum"] = lambda: [random_value(draws) for _ in range(4)]
    kind = draws.choice(TYPES[2:])
    makers = draws.sample(list(by_type[kind].items()), draws.randint(1, 3))
    makers += draws.sample(list(general.items()), draws.choice([0, 0, 1, 3]))
    return ({"type": kind} if draws.random() < 0.7 else {}) | {k: make() for k, make in makers}


def passes(prepared, text):
    try:
        prepared.check(text)
    except RequestError:
        return False
    return True


def try_schema(seed):
    draws = random.Random(seed)
    schema = {"allOf": [random_schema(draws)]}
    texts = [json.dumps(random_value(draws)) for _ in range(10)]
    try:
        prepared = SchemaCache().get(schema, "schema")
    except RequestError as error:
        message = error.message
    else:
        matcher = compile_rule(prepared.rule, BYTES)
        texts += filter(None, (walk(matcher, BYTES, n, limit=60) for n in range(4)))
        assert [t for t in texts if passes(prepared, t) != is_valid(schema, t)] == [], schema
        return
    assert "no answer can match" in message
    # An object with patterns gets no other names, even if only those could make up its count.
    if "minProperties" not in message:
        assert [text for text in texts if is_valid(schema, text)] == [], schema


@pytest.mark.parametrize(
    "seeds", [range(80), pytest.param(range(80, 600), marks=pytest.mark.long)], ids=["few", "many"]
)
def test_a_schema_has_no_dead_end_and_a_right_check_or_else_no_answer_at_all(seeds):
    for seed in seeds:
        try_schema(seed)


@pytest.mark.parametrize("stride", [8, pytest.param(1, marks=pytest.mark.long)])
def test_what_pydantic_and_zod_generate_is_taken_and_its_answers_are_valid(stride):
    schemas, finished = generated_schemas(), []
    assert len(schemas) == 200
    for seed, schema in enumerate(schemas[::stride]):
        prepared = SchemaCache().get(schema, "schema")
        if (text := walk(compile_rule(prepared.rule, BYTES), BYTES, seed)) is not None:
            finished.append(passes(prepared, text))
            # The two validators have different versions of Unicode, and so of what an emoji is.
            if "Pictographic" not in json.dumps(schema):
                assert finished[-1] == is_valid(schema, text), text
    assert sum(finished) > 0.85 * 200 / stride
