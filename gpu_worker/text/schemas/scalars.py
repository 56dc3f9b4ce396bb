"""Rewrites the keywords of strings and numbers as the tightest schema that llguidance takes."""

import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

from gpu_worker.text.schemas.formats import FORMATS
from gpu_worker.text.schemas.probe import json_rule, means_no_match, probe
from gpu_worker.text.schemas.subschema import Deadline, Place, SchemaError, Subschema, values_of
from jobs.model.job import Json

# No answer is this long, and llguidance cannot count much further.
MAX_COUNT = 2**31 - 1
# Beyond these, llguidance compiles a schema but can give up on it in the middle of an answer.
MAX_LOOKAHEADS, MAX_BOUNDED_STEP = 4, 10_000
# The patterns of one string are compiled together, which cannot be interrupted.
MAX_PATTERNS = 8
# llguidance counts the decimal places of a step in 32 bits.
MAX_PLACES = 9


def is_format_possible(keywords: Json) -> bool:
    parts = [{"pattern": keywords["pattern"].relaxed}, FORMATS[keywords["format"]]]
    return not means_no_match(probe(json_rule({"type": "string", "allOf": parts})))


def counts(branch: Sequence[Subschema], of: str) -> tuple[int, int]:
    """Return the least and the greatest `Length`, `Items` or `Properties` that all allow."""
    least = max(values_of(branch, f"min{of}"), default=0)
    return least, min([*values_of(branch, f"max{of}"), MAX_COUNT])


def count_keywords(of: str, least: int, most: int) -> Json:
    return ({f"min{of}": least} if least else {}) | ({f"max{of}": most} if most < MAX_COUNT else {})


def string_schema(branch: Sequence[Subschema], deadline: Deadline) -> Json | str:
    """Return the schema of the strings that match the whole branch, or why there are none."""
    least, most = counts(branch, "Length")
    if least > most:
        return f"no string has at least {least} and at most {most} characters"
    lengths = count_keywords("Length", least, most)
    regexes = values_of(branch, "pattern")[:MAX_PATTERNS]
    formats = [FORMATS[name] for name in values_of(branch, "format") if FORMATS[name]]
    if not regexes and not formats:
        return {"type": "string"} | lengths
    patterns = [{"pattern": regex.relaxed} for regex in regexes]
    lookaheads = [{"pattern": text} for regex in regexes for text in regex.lookaheads]
    loose = [{"pattern": regex.without_inner_anchors} for regex in regexes]
    # llguidance gives up on some intersections, so each attempt leaves more to the final check.
    for parts in (
        [lengths, *formats, *patterns, *lookaheads[:MAX_LOOKAHEADS]],
        [lengths, *formats, *patterns],
        [lengths, *formats, *loose],
        (patterns + formats)[:1],
        (formats + loose)[:1],
    ):
        deadline.check(branch[0].place)
        first, *rest = filter(None, parts)
        schema = {"type": "string"} | first | ({"allOf": rest} if rest else {})
        if not (error := probe(json_rule(schema))):
            return schema
        if means_no_match(error):
            return "no string fits its pattern, format and lengths together"
    return {"type": "string"} | lengths


def number_schema(branch: Sequence[Subschema], kind: str, deadline: Deadline) -> list[Json] | str:
    """Return the options for the numbers that match the whole branch, or why there are none."""
    # A bound is a pair, in which the second number puts an exclusive bound inside an inclusive one.
    lows = [(_exact(v), 0) for v in values_of(branch, "minimum")]
    lows += [(_exact(v), 1) for v in values_of(branch, "exclusiveMinimum")]
    highs = [(_exact(v), 0) for v in values_of(branch, "maximum")]
    highs += [(_exact(v), -1) for v in values_of(branch, "exclusiveMaximum")]
    low, high = max(lows, default=None), min(highs, default=None)
    steps = [_exact(v) for v in values_of(branch, "multipleOf")]
    if kind == "integer":
        steps.append(Fraction(1))
    step = None
    if steps:
        numerators, denominators = zip(*(each.as_integer_ratio() for each in steps), strict=True)
        step = Fraction(math.lcm(*numerators), math.gcd(*denominators))
        low = low and (step * (low[0] // step + 1 if low[1] else math.ceil(low[0] / step)), 0)
        high = high and (step * (math.ceil(high[0] / step) - 1 if high[1] else high[0] // step), 0)
    if low and high and low > high:
        and_step = "" if step in (None, 1) else " and fits `multipleOf`"
        return f"no {kind} is within its bounds{and_step}"
    if step and step.numerator > MAX_BOUNDED_STEP:
        high = None
    # llguidance would let 0 into a range from an exclusive 0 to a fraction.
    if low == (Fraction(0), 1) and high and high[0] < 1:
        low = Fraction(1, 10 ** (_places(high[0]) + 20)), 0
    if high == (Fraction(0), -1) and low and low[0] > -1:
        high = Fraction(-1, 10 ** (_places(low[0]) + 20)), 0
    bounds = {}
    if low and abs(low[0]) < 1e300:
        bounds["exclusiveMinimum" if low[1] else "minimum"] = _outwards(low[0], -math.inf)
    if high and abs(high[0]) < 1e300:
        bounds["exclusiveMaximum" if high[1] else "maximum"] = _outwards(high[0], math.inf)
    safe_bounds = {keyword: bound for keyword, bound in bounds.items() if abs(bound) <= 2**53}
    multiples = []
    if step and (step != 1 or kind == "number"):
        # llguidance cannot follow some steps, such as 0.07. It can still limit the decimal places.
        unit = Fraction(1, 10 ** _places(step))
        multiples = [{"multipleOf": _plain(m)} for m in (step, unit) if m < 2**32]
    for multiple, limits in itertools.product([*multiples, {}], (bounds, safe_bounds)):
        deadline.check(branch[0].place)
        schema = {"type": kind} | limits | multiple
        if (not multiple and limits == safe_bounds) or not probe(json_rule(schema)):
            break
    options = [schema]
    if kind == "integer":
        return options
    ranges = itertools.product(_ranges(limits), [multiple, *_coarser(multiple)])
    extras = [{"type": kind} | each | steps for each, steps in ranges][1:]
    for number, places in _prefixes(limits):
        is_within = (not low or low <= (number, 0)) and (not high or (number, 0) <= high)
        if is_within and not (step and number % step):
            extras.append(_spelled(number, places))
    for extra in extras:
        deadline.check(branch[0].place)
        if extra not in options and not probe(json_rule(extra)):
            options.append(extra)
    return options


def _spelled(number: Fraction, places: int) -> Json:
    """Return a schema for one number that may be written with so many decimal places."""
    if places == _places(number) or places > MAX_PLACES:
        return {"enum": [_plain(number)]}
    unit = Fraction(1, 10**places)
    if number < 0:
        bounds = {"exclusiveMinimum": _plain(number - unit), "maximum": _plain(number)}
    else:
        bounds = {"minimum": _plain(number), "exclusiveMaximum": _plain(number + unit)}
    return {"type": "number", "multipleOf": _plain(unit)} | bounds


def _ranges(limits: Json) -> Iterator[Json]:
    """Yield the range, and then the parts of it in which llguidance forbids a final zero.

    It forbids 0.50 above an exclusive 0, and -0.50 in any range that reaches 0. The model would
    have to add a digit. An inclusive bound just inside the range has no such fault.
    """

    def inside(bound: float, sign: int) -> float:
        return _plain(_exact(bound) + Fraction(sign, 10 ** (_places(_exact(bound)) + 6)))

    yield limits
    lower = {keyword: bound for keyword, bound in limits.items() if keyword.endswith("inimum")}
    upper = {keyword: bound for keyword, bound in limits.items() if keyword not in lower}
    if lower.get("exclusiveMinimum", -1) >= 0:
        yield upper | {"minimum": inside(lower["exclusiveMinimum"], 1)}
    elif limits and min(lower.values(), default=-1) < 0 <= upper.get("maximum", 0):
        yield lower | {"maximum": inside(min([0, *upper.values()]), -1)}


def _coarser(multiple: Json) -> Iterator[Json]:
    """Yield the step's multiples that have fewer places. Under 0.05, llguidance forbids 1.5."""
    step = _exact(multiple.get("multipleOf", 1))
    if step * 10 ** _places(step) != 1:
        for places in range(1, _places(step)):
            yield {"multipleOf": _plain(Fraction((step * 10**places).numerator, 10**places))}


def _prefixes(limits: Json) -> Iterator[tuple[Fraction, int]]:
    """Yield each bound cut or padded to some places. Under 99.99, llguidance forbids 99.9."""
    bounds = [_exact(bound) for bound in limits.values()]
    # llguidance has no such fault with integer bounds, unless the maximum is 0 or they are equal.
    if (
        any(b.denominator > 1 for b in bounds)
        or limits.get("maximum") == 0
        or bounds[:1] == bounds[1:]
    ):
        for bound in bounds:
            for places in range(max(_places(bound), 2) + 1):
                yield Fraction(math.trunc(bound * 10**places), 10**places), places


def _places(number: Fraction) -> int:
    return next(n for n in itertools.count() if 10**n % number.denominator == 0)


def _outwards(bound: Fraction, towards: float) -> float:
    """Widen a bound that llguidance would round, perhaps into the range."""
    return _plain(bound) if abs(bound) <= 2**53 else math.nextafter(bound, towards)


def listed_options(values: list[Any], place: Place) -> list[Json]:
    """Return the options for the values of an `enum`, or raise SchemaError if one has none."""
    for value in (nested := list(values)):
        if isinstance(value, dict | list):
            nested += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int) and abs(value) > 2**53:
            raise SchemaError(place, "it lists an integer beyond 2^53, which must be a string")
    # llguidance writes 1.0 only as 1. Beside 1.5, a model that began with `1.` could not go back.
    numbers = [_exact(value) for value in values if type(value) in (int, float)]
    starts = {math.trunc(number) for number in numbers if number.denominator > 1}
    return [{"enum": values}, *(_spelled(number, 1) for number in numbers if number in starts)]


def _exact(number: float) -> Fraction:
    return Fraction(repr(number))


def _plain(number: Fraction) -> float:
    return number.numerator if number.denominator == 1 else float(number)
