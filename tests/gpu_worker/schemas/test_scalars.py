"""The grammar allows each valid number and formatted string, as they are ordinarily written."""

import json
import operator
import random
from decimal import Decimal

import pytest
from llguidance import LLTokenizer

from benchmarks.structured.walks import compile_rule, walk
from gpu_worker.engine.errors import RequestError
from gpu_worker.text.schemas import SchemaCache

BYTES = LLTokenizer("byte")
HOLDS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda number, step: number % step == 0,
}
BOUNDS = [0, 0, 0.001, 0.05, 0.3, 0.301, 0.35, 0.5, 0.95, 0.99, 1, 1.05, 3.14159, 10, 99.99, 100]


def fits(matcher, text):
    matcher = matcher.deep_copy()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def try_numbers(keywords):
    prepared = SchemaCache().get({"type": "number"} | keywords, "schema")
    matcher = compile_rule(prepared.rule, BYTES)
    exact = {keyword: Decimal(str(value)) for keyword, value in keywords.items()}
    offsets = [Decimal(text) for text in ("0", "0.001", "0.01", "0.05", "0.1", "0.5", "1")]
    near = {at + sign * by for at in [0, *exact.values()] for by in offsets for sign in (1, -1)}
    for text in {f"{number:z.{places}f}" for number in near for places in range(5)}:
        number = Decimal(text)
        is_valid = all(HOLDS[keyword](number, value) for keyword, value in exact.items())
        # Zeros may pad a number to two places, or to those of its step.
        padded = -exact.get("multipleOf", Decimal("0.01")).as_tuple().exponent
        if not is_valid or not text.endswith("0") or len(text.partition(".")[2]) <= padded:
            assert fits(matcher, text) == is_valid, (keywords, text)
    if text := walk(matcher, BYTES, 0, limit=40):
        prepared.check(text)


@pytest.mark.parametrize(
    "keywords",
    [
        {"minimum": 0, "exclusiveMaximum": 100, "multipleOf": 0.01},
        {"maximum": 99.99},
        {"minimum": -0.95, "maximum": 0.35},
        {"minimum": -1, "maximum": 1},
        {"exclusiveMinimum": 0},
        {"multipleOf": 0.05},
    ],
    ids=str,
)
def test_a_common_range_allows_its_numbers_and_no_others(keywords):
    try_numbers(keywords)


@pytest.mark.parametrize("count", [25, pytest.param(600, marks=pytest.mark.long)])
def test_a_random_range_allows_its_numbers_and_no_others(count):
    for draws in map(random.Random, range(count)):
        low, high = sorted(draws.choice(BOUNDS) * draws.choice([1, -1]) for _ in range(2))
        keywords = {
            draws.choice(["minimum", "exclusiveMinimum"]): low,
            draws.choice(["maximum", "exclusiveMaximum"]): high,
            "multipleOf": draws.choice([0.01, 0.05, 0.1, 0.25, 0.5]),
        }
        try:
            try_numbers(dict(draws.sample(list(keywords.items()), draws.randint(1, 3))))
        except RequestError as error:
            if "no number is within its bounds" not in error.message:
                raise


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("duration", "PT1.5S PT1H5S P1Y2D -P1D P2W P1DT0.000001S", "P PT P1DT P1S PT1.5H1S"),
        ("ipv6", "::ffff:1.2.3.4 :: ::1 FE80::1%eth0 1:2:3:4:5:6:7:8 1:2::", "1::2::3 1:2 ::1.2.3"),
        ("ipv4", "0.0.0.0 255.255.255.255", "256.0.0.1"),
        ("date-time", "2024-01-01T10:00:00 2024-01-01T10:00:00.123456+05:30", "2024-01-01"),
        ("time", "10:00:00 23:59:59.5Z", "24:00:00"),
        ("uuid", "123E4567-e89b-12D3-A456-426614174000", "123"),
        ("email", "josé@exämple.com o'b+c@a-b.org", "a@-b a@b@c"),
        ("hostname", "example.com. localhost", "a_b"),
        (
            "uri",
            "http://u:p@a.b:80/x?y[]=1&z={a|b}#f https://例え.jp/パス?q=é http://[::1]/ urn:a:b file:///a",
            "example.com http://a:b/ http://a/%zz http://a/<b>",
        ),
    ],
)
def test_a_format_takes_what_pydantic_and_zod_do(name, right, wrong):
    prepared = SchemaCache().get({"type": "string", "format": name}, "schema")
    matcher = compile_rule(prepared.rule, BYTES)
    for value in right.split():
        text = json.dumps(value, ensure_ascii=False)
        assert fits(matcher, text), value
        prepared.check(text)
    for value in wrong.split():
        text = json.dumps(value)
        assert not fits(matcher, text), value
        with pytest.raises(RequestError, match="`format` fails"):
            prepared.check(text)
