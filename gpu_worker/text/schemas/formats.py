"""The string formats, as patterns that both Rust and Python read.

They take what pydantic and zod do, where that is more than the standard allows. A narrower grammar
would make the model write another value, such as `PT15S` for `PT1.5S`.
"""

from jobs.model.job import Json


def _amounts(units: str) -> str:
    """Match amounts of one or more of the units, in order. Only the last may have a fraction."""
    whole = [rf"(?:\d+{unit})?" for unit in units]
    return "|".join(rf"{''.join(whole[:n])}\d+(?:[.,]\d+)?{unit}" for n, unit in enumerate(units))


# llguidance's own formats allow the year 0, a 60th second, and 29 February in any year.
YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
DATE = (
    rf"(?:{YEAR}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    rf"|(?:0[13578]|1[02])-31)|(?:\d\d{FOURTH}|{FOURTH}00)-02-29)"
)
CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
TIME = rf"{CLOCK}:[0-5]\d(?:\.\d+)?(?:Z|[+-]{CLOCK})?"
DURATION = (
    rf"[+-]?P(?:{_amounts('YMWD')}|(?:\d+Y)?(?:\d+M)?(?:\d+W)?(?:\d+D)?T(?:{_amounts('HMS')}))"
)

HEX, OCTET = "[0-9A-Fa-f]", r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
WORD = f"{HEX}{{1,4}}"
LAST_WORDS = rf"(?:{WORD}:{WORD}|{OCTET}(?:\.{OCTET}){{3}})"
# An address has eight words, or else at most seven around one `::`.
AFTER_GAP = [*(f"(?:{WORD}:){{{n}}}{LAST_WORDS}" for n in range(5, -1, -1)), WORD, ""]
IPV6 = f"(?:{WORD}:){{6}}{LAST_WORDS}|::{AFTER_GAP[0]}|" + "|".join(
    f"(?:(?:{WORD}:){{0,{n}}}{WORD})?::{rest}" for n, rest in enumerate(AFTER_GAP[1:])
)

LABEL = "[0-9A-Za-z](?:[0-9A-Za-z-]{0,61}[0-9A-Za-z])?"
LETTERS = "0-9A-Za-z\u00c0-\U0010ffff"
ATOM, WIDE_LABEL = f"[{LETTERS}!#$%&'*+/=?^_`{{|}}~-]+", f"[{LETTERS}]+(?:-+[{LETTERS}]+)*"
URI_NAME = f"[{LETTERS}._~!$&'()*+,;=-]|%{HEX}{HEX}"
URI_TEXT = rf"{URI_NAME}|[:@?#\[\]^`{{|}}\xa1-\xbf]"
AUTHORITY = rf"(?:(?:{URI_NAME}|:)*@)?(?:\[(?:{HEX}|[:.])+\]|(?:{URI_NAME})*)(?::\d*)?"
URI_TAIL = f"(?:{URI_TEXT}|/)*"
URI = (
    f"[A-Za-z][0-9A-Za-z+.-]*:(?://{AUTHORITY}(?:[/?#]{URI_TAIL})?|/?(?:(?:{URI_TEXT}){URI_TAIL})?)"
)

FORMAT_PATTERNS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "duration": DURATION,
    "uuid": f"{HEX}{{8}}(?:-{HEX}{{4}}){{3}}-{HEX}{{12}}",
    "hostname": rf"{LABEL}(?:\.{LABEL})*\.?",
    "email": rf"{ATOM}(?:\.{ATOM})*@{WIDE_LABEL}(?:\.{WIDE_LABEL})*",
    "ipv6": f"(?:{IPV6})(?:%[0-9A-Za-z._-]+)?",
    "uri": URI,
}
CHECKED_FORMATS = (
    *("idn-email", "idn-hostname", "iri", "iri-reference", "json-pointer", "regex"),
    *("relative-json-pointer", "uri-reference", "uri-template"),
)
# What the grammar enforces for each format of the standard. Any other format is an annotation.
FORMATS: dict[str, Json] = {
    **{name: {"pattern": f"^{pattern}$"} for name, pattern in FORMAT_PATTERNS.items()},
    "ipv4": {"format": "ipv4"},
    **{name: {} for name in CHECKED_FORMATS},
}
