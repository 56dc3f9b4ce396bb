"""Rewrites the keywords of strings and numbers as the tightest schema that llguidance takes."""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction

from gpu_worker.text.schemas.probe import json_rule, means_no_match, probe
from gpu_worker.text.schemas.subschema import Deadline, Subschema, values_of
from jobs.model.job import Json

# llguidance's own formats allow the year 0, a 60th second, and 29 February in any year.
YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
DATE = (
    rf"(?:{YEAR}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    rf"|(?:0[13578]|1[02])-31)|(?:\d\d{FOURTH}|{FOURTH}00)-02-29)"
)
CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
TIME = rf"{CLOCK}:[0-5]\d(?:\.\d+)?(?:Z|[+-]{CLOCK})"
# The validator's own formats reject addresses that are in use, such as `r3---a.example.com`.
LABEL, ATOM = "[0-9A-Za-z](?:[0-9A-Za-z-]{0,61}[0-9A-Za-z])?", "[0-9A-Za-z!#$%&'*+/=?^_`{|}~-]+"
HOSTNAME = rf"{LABEL}(?:\.{LABEL})*"
ADDRESS_FORMATS = {"hostname": HOSTNAME, "email": rf"{ATOM}(?:\.{ATOM})*@{HOSTNAME}"}
CHECKED_FORMATS = (
    *("idn-email", "idn-hostname", "iri", "iri-reference", "json-pointer", "regex"),
    *("relative-json-pointer", "uri-reference", "uri-template"),
)
# What the grammar enforces for each format of the standard. Any other format is an annotation.
FORMATS: dict[str, Json] = {
    "date": {"pattern": f"^{DATE}$"},
    "time": {"pattern": f"^{TIME}$"},
    "date-time": {"pattern": f"^{DATE}T{TIME}$"},
    "uuid": {"pattern": "^[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$"},
    **{name: {"pattern": f"^{pattern}$"} for name, pattern in ADDRESS_FORMATS.items()},
    **{name: {"format": name} for name in ("duration", "ipv4", "ipv6", "uri")},
    **{name: {} for name in CHECKED_FORMATS},
}
# No answer is this long, and llguidance cannot count much further.
MAX_COUNT = 2**31 - 1
# Beyond these, llguidance compiles a schema but can give up on it in the middle of an answer.
MAX_LOOKAHEADS, MAX_BOUNDED_STEP = 4, 10_000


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
    regexes = values_of(branch, "pattern")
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


def number_schema(branch: Sequence[Subschema], kind: str, deadline: Deadline) -> Json | str:
    """Return the schema of the numbers that match the whole branch, or why there are none."""
    # A bound is a pair, in which the second number puts an exclusive bound inside an inclusive one.
    lows = [(_exact(v), 0) for v in values_of(branch, "minimum")]
    lows += [(_exact(v), 1) for v in values_of(branch, "exclusiveMinimum")]
    highs = [(_exact(v), 0) for v in values_of(branch, "maximum")]
    highs += [(_exact(v), -1) for v in values_of(branch, "exclusiveMaximum")]
    low, high = max(lows, default=None), min(highs, default=None)
    steps = [_exact(v) for v in values_of(branch, "multipleOf")] + [Fraction(1)] * (
        kind == "integer"
    )
    step = None
    if steps:
        numerators, denominators = zip(*(each.as_integer_ratio() for each in steps), strict=True)
        step = Fraction(math.lcm(*numerators), math.gcd(*denominators))
        low = low and (step * (low[0] // step + 1 if low[1] else math.ceil(low[0] / step)), 0)
        high = high and (step * (math.ceil(high[0] / step) - 1 if high[1] else high[0] // step), 0)
    if low and high and low > high:
        return f"no {kind} is within its bounds" + " and fits `multipleOf`" * (
            step not in (None, 1)
        )
    if step and step.numerator > MAX_BOUNDED_STEP:
        high = None
    bounds = {}
    if low and abs(low[0]) < 1e300:
        bounds["exclusiveMinimum" if low[1] else "minimum"] = _plain(low[0])
    if high and abs(high[0]) < 1e300:
        bounds["exclusiveMaximum" if high[1] else "maximum"] = _plain(high[0])
    safe_bounds = {keyword: bound for keyword, bound in bounds.items() if abs(bound) <= 2**53}
    multiples = []
    if step and (step != 1 or kind == "number"):
        # llguidance cannot follow some steps, such as 0.07. It can still limit the decimal places.
        unit = next(10**n for n in itertools.count() if 10**n % step.denominator == 0)
        multiples = [{"multipleOf": _plain(m)} for m in (step, Fraction(1, unit)) if m < 2**32]
    for multiple, limits in itertools.product([*multiples, {}], (bounds, safe_bounds)):
        deadline.check(branch[0].place)
        schema = {"type": kind} | limits | multiple
        if (not multiple and limits == safe_bounds) or not probe(json_rule(schema)):
            break
    return schema


def _exact(number: float) -> Fraction:
    return Fraction(repr(number))


def _plain(number: Fraction) -> float:
    return number.numerator if number.denominator == 1 else float(number)
