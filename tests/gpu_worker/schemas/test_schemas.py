"""What a schema's grammar enforces, what is left to the final check, and what is refused."""

import json
from functools import reduce

import pytest
from llguidance import LLTokenizer

from benchmarks.structured.walks import compile_rule, walk
from gpu_worker.engine.errors import RequestError
from gpu_worker.text.schemas import SchemaCache, cache

BYTES = LLTokenizer("byte")
INTEGER, STRING, NULL = ({"type": kind} for kind in ("integer", "string", "null"))


def prepare(schema, **options):
    return SchemaCache().get(schema, "schema", **options)


def can_write(prepared, value):
    matcher = compile_rule(prepared.rule, BYTES)
    assert matcher.get_error() == ""
    text = json.dumps(value, ensure_ascii=False).encode()
    return matcher.consume_tokens(list(text)) and matcher.is_accepting()


def failure(code, function, *arguments):
    with pytest.raises(RequestError) as caught:
        function(*arguments)
    assert caught.value.code == code
    return caught.value.message


def record(required=True, /, **properties):
    return {"type": "object", "properties": properties, "required": [*properties] * required}


def tagged(kind, **properties):
    return record(kind={"const": kind}, **properties)


def chain(length, link, last=INTEGER):
    links = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): last}}


A, B, AB = {"a": 1}, {"b": 1}, {"a": 1, "b": 1}
EITHER = record(False, a=INTEGER, b=INTEGER)
MODELS = [record(a=INTEGER), record(b=INTEGER)]
# Each case is a schema, values that the grammar allows, and values that it does not.
ENFORCED = {
    "listed properties": (record(a=INTEGER), [A], [AB]),
    "json_object": ({"type": "object"}, [{}, {"x": {"y": [1]}}], [[]]),
    "additional true": (record(a=INTEGER) | {"additionalProperties": True}, [AB], [B]),
    "additional schema": (record(a=NULL) | {"additionalProperties": NULL}, [], [{"a": None} | B]),
    "unlisted required": (record(a=INTEGER) | {"required": ["b"]}, [AB, B], [A, AB | {"c": 1}]),
    "minProperties": (record(a=INTEGER) | {"minProperties": 2}, [AB], [A]),
    "allOf": ({"allOf": [record(a=INTEGER)]} | record(b=INTEGER), [AB], [A, AB | {"c": 1}]),
    "$ref with siblings": (
        record(a=INTEGER) | {"$ref": "#/definitions/b", "definitions": {"b": record(b=INTEGER)}},
        [AB],
        [B],
    ),
    "anyOf with siblings": (
        record(a=INTEGER) | {"anyOf": [record(b=INTEGER), record(c=INTEGER)]},
        [AB, A | {"c": 1}, AB | {"c": 1}],
        [A, AB | {"c": "x"}, AB | {"d": 1}],
    ),
    "anyOf of names": (
        record(a=INTEGER) | {"anyOf": [{"required": ["b"]}, {"required": ["c"]}]},
        [AB, AB | {"c": 1}],
        [A, AB | {"d": 1}],
    ),
    "anyOf of an object": ({"type": "object", "anyOf": MODELS}, [A, B, AB], [{}]),
    "anyOf before its object": (
        {"allOf": [{"anyOf": MODELS}, record(False, a=INTEGER)], "unevaluatedProperties": False},
        [A, B, AB],
        [{}],
    ),
    "anyOf of whole models": ({"anyOf": MODELS}, [A, B], [AB]),
    "forbidden property": (record(False, a=False, c={"not": {}}), [{}, B], [A, {"c": 1}]),
    "order after oneOf": ({"oneOf": [record(b={"const": 1})]} | EITHER, [AB], [B | A]),
    "order after allOf": ({"allOf": [record(b=INTEGER)]} | EITHER, [AB], [B | A]),
    "whole number in an enum": ({"enum": [1.0, 1.5, 2**53]}, [1, 1.0, 1.5, 2**53], [1.1]),
    "rounded bound": (INTEGER | {"minimum": 0, "maximum": 2**55 + 3}, [2**55 + 3], [-1]),
    "discriminator": (
        {"oneOf": [tagged("x", a=INTEGER), tagged("y", b=INTEGER)]},
        [{"kind": "x"} | A, {"kind": "y"} | B],
        [{"kind": "x"} | B],
    ),
    "either": (EITHER | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, [A, B], [{}, AB]),
    "dependentRequired": (EITHER | {"dependentRequired": {"a": ["b"]}}, [{}, B, AB], [A]),
    "if": (
        EITHER | {"if": record(a={"minimum": 5}), "then": {"required": ["b"]}},
        [A, {"a": 5} | B],
        [{"a": 5}],
    ),
    "not": ({"type": "object", "not": {"required": ["a"]}}, [B], [A]),
    "not const": ({"enum": [1, 2, "a"], "type": "integer", "not": {"const": 2}}, [1], [2, "a"]),
    "keys by enum": ({"propertyNames": {"enum": ["a"]}, "additionalProperties": INTEGER}, [A], [B]),
    "keys by pattern": ({"propertyNames": {"pattern": "^a"}}, [A], [B]),
    "patternProperties": ({"patternProperties": {"^a": INTEGER}}, [A], [B, {"a": "x"}]),
    "overlapping patterns": ({"patternProperties": {"a": INTEGER, "b": INTEGER}}, [AB], [{"c": 1}]),
    "old tuple": ({"items": [INTEGER], "additionalItems": False}, [[1]], [[1, 1], ["a"]]),
    "recursion": (
        record(next={"anyOf": [{"$ref": "#"}, NULL]}),
        [{"next": {"next": None}}],
        [{"next": {}}],
    ),
    "endless option": (record(False, a=record(b={"$ref": "#/properties/a"})), [{}], [A]),
    "anchor": ({"items": {"$ref": "#n"}, "$defs": {"x": {"$anchor": "n"} | NULL}}, [[None]], [[1]]),
    "metaschema": (
        {"$ref": "http://json-schema.org/draft-07/schema#/definitions/nonNegativeInteger"},
        [0],
        [-1],
    ),
    "long chain": (chain(3500, lambda reference: reference), [1], ["a"]),
    "nullable": ({"enum": ["a"], "nullable": True}, ["a", None], ["b"]),
    "draft 4 bound": (INTEGER | {"minimum": 0, "exclusiveMinimum": True}, [1], [0]),
    "safe integer": (INTEGER | {"maximum": 2**53 - 1}, [2**53 - 1], [2**53]),
    "64 bits": (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, [-5, 2**63 - 1], [0.5]),
    "cents": ({"multipleOf": 0.01}, [19.99, 0.07], [0.001]),
    "unknown format": (STRING | {"format": "path"}, ["any thing"], [1]),
    "date": ({"format": "date"}, ["2024-02-29", "2000-02-29"], ["2023-02-29", "1900-02-29"]),
    "hostname": ({"format": "hostname"}, ["r3---a.example.com"], ["a..b", "-a"]),
    "email": ({"format": "email"}, ["a" * 70 + "+b@example.com"], ["a@", "a..b@c"]),
    "negative lookahead in a key": (
        {"patternProperties": {"^(?!a)": False}, "additionalProperties": INTEGER},
        [A],
        [],
    ),
    "format against pattern": ({"format": "time", "pattern": r"^\d\d:\d\d$"}, ["10:30"], ["x"]),
    "lookaheads": ({"pattern": r"^(?=.*[A-Z])(?=.*\d).{3}$"}, ["aB1"], ["ab1", "aBc"]),
    "keyword of another type": (STRING | {"required": True}, ["a"], [1]),
    "700 optional properties": (record(False, **{f"p{n}": NULL for n in range(700)}), [{}], [A]),
}


@pytest.mark.parametrize(("schema", "right", "wrong"), ENFORCED.values(), ids=ENFORCED)
def test_the_grammar_allows_right_answers_and_no_wrong_ones(schema, right, wrong):
    prepared = prepare(schema)
    assert [value for value in right + wrong if can_write(prepared, value)] == right
    for value in right:
        prepared.check(json.dumps(value))


@pytest.mark.parametrize(
    ("parameters", "takes_arguments"),
    [
        ({}, False),
        ({"type": "object"}, False),
        ({"type": "object", "properties": {}}, False),
        ({"additionalProperties": INTEGER}, True),
        ({"properties": {"a": INTEGER}}, True),
    ],
)
def test_a_function_without_properties_takes_no_arguments(parameters, takes_arguments):
    prepared = prepare(parameters, is_arguments=True)
    assert [can_write(prepared, value) for value in ({}, A, 1)] == [True, takes_arguments, False]


def test_a_pattern_that_the_listed_names_use_up_is_no_dead_end():
    rank = INTEGER | {"multipleOf": 5, "minimum": 0, "maximum": 50}
    patterns = {"patternProperties": {"^rank$": INTEGER}, "additionalProperties": False}
    matcher = compile_rule(prepare(record(rank=rank) | patterns).rule, BYTES)
    ranks = {json.loads(walk(matcher, BYTES, seed))["rank"] for seed in range(30)}
    assert {0, 5} < ranks <= set(range(0, 51, 5))


@pytest.mark.parametrize(
    ("schema", "right", "wrong", "cause"),
    [
        (
            record(a={"anyOf": [{"type": "array", "uniqueItems": True}, NULL]}),
            {"a": [1, 2]},
            {"a": [1, 1]},
            "`uniqueItems` fails at /a: [1,1] has non-unique elements",
        ),
        ({"items": {"not": {"pattern": "a"}}}, ["b"], ["b", "a"], "`not` fails at /1"),
        ({"format": "regex"}, "(?P<n>a)", "))", "`format` fails at the top level"),
        ({"contains": NULL}, [None], [1], "`contains` fails at the top level"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, 1.5, 1, "2 of its options match"),
        ({"multipleOf": 0.07}, 0.21, 0.22, "0.22 is not a multiple of 0.07"),
        ({"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, "2.50", ".", r'0*\d*\.?\d*$"'),
    ],
)
def test_the_check_names_what_the_grammar_let_through(schema, right, wrong, cause):
    prepared = prepare(schema)
    assert can_write(prepared, right)
    assert can_write(prepared, wrong)
    prepared.check(json.dumps(right))
    assert cause in failure("schema_mismatch", prepared.check, json.dumps(wrong))


@pytest.mark.parametrize("text", ['{"a": 1', "", "NaN", "[" * 100_000, "[" * 300 + "]" * 300])
def test_the_check_fails_what_it_cannot_read(text):
    assert "The answer is" in failure("schema_mismatch", prepare({}).check, text)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"$ref": "#"}, "schema: no answer can match, since its `$ref` leads back to itself"),
        (record(a={"allOf": [{"$ref": "#/properties/a"}]}), "at /properties/a: no answer can"),
        (record(a={"$ref": "#"}), "since it must contain itself"),
        (record(a=INTEGER | {"minimum": 5, "maximum": 4}), "at /properties/a: no answer can"),
        (record(a=STRING | {"pattern": "^ab$", "maxLength": 1}), "no string fits its pattern"),
        ({"allOf": [STRING, INTEGER]}, "it allows no type of value"),
        (record(a={"type": "banana"}), 'at /properties/a/type: "banana" is not a type'),
        ({"items": [{"minimum": "1"}]}, 'at /items/0/minimum: "1" is not a number'),
        ({"pattern": "(a"}, "at /pattern: the regex is not valid: unclosed group"),
        ({"$ref": "#/$defs/gone"}, 'at /$ref: "#/$defs/gone" names no schema'),
        ({"$ref": "other.json"}, "is in another document, and none is ever fetched"),
        ({"const": "x" * 131_072}, "its grammar has over 131,072 characters"),
        ({"title": "x" * 524_288}, "the limit is 524,288"),
        (record(a={"enum": [1, 2**53 + 1]}), "at /properties/a: it lists an integer beyond 2^53"),
        ({"const": {"a": [-(2**60)]}}, "it lists an integer beyond 2^53"),
        ({"const": 10**5000}, "a number with too many digits"),
        ({"pattern": "a?" * 50_000}, "at /pattern: it has 100,000 characters; the limit is 8,192"),
        ({"pattern": "(?=a)" * 501}, "over 500 groups, lookarounds and repeats"),
        ({"pattern": r"(?=\p{L}{1,900})" * 100}, "once its counted repeats are written out"),
        ({"pattern": r"(?x)((\pL) {90}) {90}"}, "once its counted repeats are written out"),
        ({"const": "\ud800"}, "half of a surrogate pair"),
        (reduce(lambda inner, _: {"items": inner}, range(200), {}), "more than 128 levels deep"),
        (chain(200, lambda reference: {"allOf": [reference]}), "more than 64 levels"),
    ],
)
def test_a_refusal_names_the_place_and_the_cause(schema, cause):
    assert cause in failure("invalid_grammar", prepare, schema)


@pytest.mark.parametrize("text", [r'{"a": "\ud800"}', r'{"a": {"\ud800": 1}}', '{"a": "\ud800"}'])
def test_half_of_a_surrogate_pair_fails_the_check(text):
    failure("schema_mismatch", prepare({"properties": {"a": INTEGER}}).check, text)


def test_a_file_is_never_read(tmp_path):
    (file := tmp_path / "schema.json").write_text("{}")
    assert "another document" in failure("invalid_grammar", prepare, {"$ref": file.as_uri()})


@pytest.mark.parametrize(
    "schema",
    [
        chain(30, lambda reference: {"anyOf": [reference, reference]}),
        chain(30, lambda reference: {"allOf": [reference] * 2}) | {"unevaluatedItems": False},
    ],
)
def test_a_schema_that_expands_exponentially_is_refused(schema, monkeypatch):
    monkeypatch.setattr(cache, "PREPARE_SECONDS", 0.1)
    assert "too complex" in failure("invalid_grammar", prepare, schema)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (chain(30, lambda reference: {"allOf": [reference, reference]}), 1),
        ({"not": {"pattern": r"^(a*)*\1b$"}}, "a" * 40),
        ({"patternProperties": {r"^(a*)*\1b$": False}}, {"a" * 40: 1}),
        ({"not": {"format": "regex"}}, "a" * 10_000),
    ],
)
def test_an_answer_that_cannot_be_checked_in_time_does_not_pass(schema, value, monkeypatch):
    monkeypatch.setattr(cache, "CHECK_SECONDS", 0.1)
    assert "too long" in failure("schema_mismatch", prepare(schema).check, json.dumps(value))


def test_the_cache_keeps_the_most_recently_used_schemas(monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHED_SCHEMAS", 2)
    schemas = SchemaCache()
    integer, string = schemas.get(INTEGER, "a"), schemas.get(STRING, "a")
    assert schemas.get(dict(INTEGER), "b") is integer
    schemas.get(NULL, "a")
    assert schemas.get(INTEGER, "a") is integer
    assert schemas.get(STRING, "a") is not string


def test_a_cached_refusal_names_the_field_of_each_request():
    schemas = SchemaCache()
    for field in ("tools[0].function.parameters", "text.format.schema"):
        assert f"{field} at /type" in failure("invalid_grammar", schemas.get, {"type": 1}, field)
