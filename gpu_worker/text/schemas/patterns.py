"""Translates regexes to Rust's syntax, which llguidance and the validator both read."""

import re
import time

import jsonschema_rs
from llguidance import regex_to_lark

from gpu_worker.engine.grammars.constraint import explain, unenforceable
from gpu_worker.text.schemas.probe import means_no_match, probe

# The size is enough for `\p{L}{1,1000}`, which the default is not.
REGEX_LIMITS = jsonschema_rs.FancyRegexOptions(backtrack_limit=100_000, size_limit=64 * 2**20)
# A compile cannot be interrupted, so these keep it under a second. Its time is quadratic in the
# number of optional parts, and Rust takes up to 5 ms to fold the case of one class.
MAX_LENGTH, MAX_PARTS, MAX_FOLDED_CLASSES, MAX_EXPANDED_SIZE = 8192, 500, 100, 1_500_000

ESCAPE = (
    r"\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\[pPux]\{[^}\\]*\}|\\u\w{4}|\\x\w\w|\\[cpP][A-Za-z]"
    r"|\\."
)
SET_OPERATION = re.compile(r"(&&|--)(\[[^\]\[]*\])(?=\]|$)")
CLASS_ITEM = re.compile(rf"{ESCAPE}|\[:[a-z]+:\]|{SET_OPERATION.pattern}|[^\]]", re.DOTALL)
QUANTIFIER = re.compile(r"(?:[*+?]|\{(?:\d+(?:,\d*)?|,\d+)\})[?+]?")
BACKREFERENCE = re.compile(r"\\[1-9]\d?|\\k<\w+>|\(\?P=\w+\)")
TOKEN = re.compile(
    # In ECMAScript `[^]` is any character. In Python and Rust it opens a class that excludes `]`.
    rf"\[\^\](?![^\[\]]*\])|\[\^?+\]?+(?:{CLASS_ITEM.pattern})*+(?:\]|\Z)|{QUANTIFIER.pattern}"
    rf"|{BACKREFERENCE.pattern}|\(\?(?:<?[=!]|>|P?<\w+>|[a-zA-Z-]*[:)])|{ESCAPE}|.",
    re.DOTALL,
)
LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
# JSON Schema follows ECMAScript, in which digits and word characters are ASCII.
SHORTHANDS = {
    r"\d": "0-9",
    r"\D": r"\x00-/:-\x{10ffff}",
    r"\w": "0-9A-Za-z_",
    r"\W": r"\x00-/:-@\[-\^`\{-\x{10ffff}",
    r"\s": r"\p{space}",
    r"\S": r"\P{space}",
}
# The validator reads no class within a class, so these are spelled out too.
POSIX_CLASSES = (
    r"alnum=0-9A-Za-z alpha=A-Za-z ascii=\x00-\x7f blank=\t\x20 cntrl=\x00-\x1f\x7f digit=0-9"
    r" graph=!-~ lower=a-z print=\x20-~ punct=!-/:-@\[-`\{-~ space=\t-\r\x20 upper=A-Z"
    r" word=0-9A-Za-z_ xdigit=0-9A-Fa-f"
)
SUBCLASSES = SHORTHANDS | {f"[:{k}:]": v for k, v in re.findall(r"(\w+)=(\S+)", POSIX_CLASSES)}
SPELLINGS = {r"\A": "^", r"\Z": "$", r"\z": "$", "[^]": "(?s:.)", "{": r"\{", "}": r"\}"}


class Regex:
    """A schema's pattern, which may match anywhere in a string.

    llguidance has no lookarounds, word boundaries or backreferences. So the grammar gets `relaxed`,
    which matches every string that `exact` does, and maybe more.
    """

    def __init__(self, source: str) -> None:
        """Raise ValueError if the pattern is not valid, or would take long to compile."""
        if cause := _excess(source):
            raise ValueError(cause)
        if _is_slow_to_fold(source):
            raise ValueError("it has too many classes for a pattern that ignores case")
        if _expanded_size(source) > MAX_EXPANDED_SIZE:
            raise ValueError("it is too large once its counted repeats are written out")
        tokens = _number_groups([_translate(token[0]) for token in TOKEN.finditer(source)])
        relaxed = _relax(tokens)
        self.source, self.relaxed = source, "".join(relaxed)
        self.exact = "".join(map(_without_set_operation, tokens))
        start = time.thread_time()
        try:
            self.validator = jsonschema_rs.Draft202012Validator(
                {"pattern": self.exact}, pattern_options=REGEX_LIMITS
            )
        except ValueError:
            error = probe(f"/{regex_to_lark(self.relaxed, '')}/")
            raise ValueError(explain(error) if error else "it is not valid, or too large") from None
        self.compile_seconds = time.thread_time() - start
        self.lookaheads = _leading_lookaheads(tokens)
        # llguidance also rejects an anchor that a match may pass in the middle, as in `(a(,|$))+`.
        self.without_inner_anchors = "".join(
            token
            for n, token in enumerate(relaxed)
            if token not in ("^", "$") or n in (0, len(relaxed) - 1)
        )


def regex_rule(pattern: str, field: str) -> str:
    """Return the Lark expression for a text that matches the whole pattern."""
    if cause := _excess(pattern):
        raise unenforceable(f"{field}: {cause}")
    rule = f"/{regex_to_lark(pattern, '')}/" if pattern else '""'
    # The engine compiles in a thread of its own, so it is left to judge a slow pattern.
    if not _is_slow_to_fold(pattern) and (error := probe(rule)):
        cause = "no text can match it" if means_no_match(error) else explain(error)
        raise unenforceable(f"{field}: {cause}")
    return rule


def _excess(pattern: str) -> str | None:
    """Return why the pattern must not be handed to a compiler, or None if it may be."""
    if len(pattern) > MAX_LENGTH:
        return f"it has {len(pattern):,} characters; the limit is {MAX_LENGTH:,}"
    if re.search(r"[\ud800-\udfff]", pattern):
        return "it has half of a surrogate pair"
    tokens = (token[0] for token in TOKEN.finditer(pattern))
    if sum(token[0] == "(" or bool(QUANTIFIER.fullmatch(token)) for token in tokens) > MAX_PARTS:
        return f"it has over {MAX_PARTS} groups, lookarounds and repeats"
    return None


def _expanded_size(pattern: str) -> int:
    """Estimate the size of the validator's automata, in which a plain character counts as 1.

    The validator's own limit applies to each piece between lookarounds, and not to their sum.
    """
    if re.search(r"\(\?[a-zA-Z]{0,6}x", pattern):
        # In verbose mode, spaces and comments may stand between an item and its count.
        pattern = re.sub(rf"#.*|\s|((?s:{TOKEN.pattern}))", r"\1", pattern)
    groups = [[0]]
    for token in (found[0] for found in TOKEN.finditer(pattern)):
        if QUANTIFIER.fullmatch(token):
            groups[-1][-1] *= max([1, *(int(count[:20]) for count in re.findall(r"\d+", token))])
        elif token == ")" and len(groups) > 1:
            size = sum(groups.pop())
            groups[-1].append(size)
        elif token[0] == "(" and token[-1] != ")":
            groups.append([1])
        elif re.search(r"\\[pP]", token):
            groups[-1].append(1000)
        else:
            groups[-1].append(10 + len(token) if token[0] in r"[.\\" else 1)
    return sum(map(sum, groups))


def _is_slow_to_fold(pattern: str) -> bool:
    classes = re.findall(r"\[|\\[pPDSW]", pattern)
    return len(classes) > MAX_FOLDED_CLASSES and bool(re.search(r"\(\?[a-zA-Z]{0,6}i", pattern))


def _translate(token: str) -> str:
    if token in SPELLINGS:
        return SPELLINGS[token]
    if token in SHORTHANDS:
        return f"[{SHORTHANDS[token]}]"
    if token.startswith("[") and token.endswith("]"):
        return _translate_class(token[1:-1])
    return token.replace("{,", "{0,") if token.startswith("{,") else _translate_escape(token)


def _translate_class(body: str) -> str:
    negation, body = ("^", body[1:]) if body.startswith("^") else ("", body)
    items = [item[0] for item in CLASS_ITEM.finditer(re.sub(r"^\]", r"\\]", body))]
    parts: list[str] = []
    for n, item in enumerate(items):
        # Rust rejects a hyphen beside a shorthand, and reads `--` as the difference of two sets.
        is_range = (
            item == "-"
            and 0 < n < len(items) - 1
            and "-" not in parts[-2:]
            and not {items[n - 1], items[n + 1]} & SUBCLASSES.keys()
        )
        if item in ("[", "&", "~", "-") and not is_range:
            parts.append(f"\\{item}")
        elif item in SUBCLASSES:
            parts.append(SUBCLASSES[item])
        else:
            parts.append(r"\x08" if item == r"\b" else _translate_escape(item))
    return f"[{negation}{''.join(parts)}]"


def _translate_escape(token: str) -> str:
    if re.fullmatch(r"(\\u\w{4}){2}", token):
        character = bytes.fromhex(token.replace(r"\u", "")).decode("utf-16-be")
        return rf"\x{{{ord(character):x}}}"
    if re.fullmatch(r"\\c.", token):
        return rf"\x{ord(token[2]) % 32:02x}"
    # Rust reads `\<` and `\>` as word boundaries, and rejects an escaped character beyond ASCII.
    if re.fullmatch(r"\\[<>/\x80-\U0010ffff]", token):
        return token[1]
    return r"\x00" if token == r"\0" else token


def _number_groups(tokens: list[str]) -> list[str]:
    """Refer to named groups by their numbers, since the validator reads no other backreference."""
    groups = [token for token in tokens if re.fullmatch(r"\((\?P?<\w+>)?", token)]
    spellings: dict[str, str] = {}
    for number, group in enumerate(groups, 1):
        name = group.partition("<")[2][:-1]
        spellings |= {group: "(", rf"\k<{name}>": rf"\{number}", f"(?P={name})": rf"\{number}"}
    return [spellings.get(token, token) for token in tokens]


def _without_set_operation(token: str) -> str:
    """Write Rust's `[a-z&&[^x]]` or `[a-z--[x]]` with a lookahead, which the validator reads."""
    if not (found := SET_OPERATION.search(token)):
        return token
    is_negated = token.startswith("[^")
    rest = f"[{token[1 + is_negated : found.start()]}]"
    both = f"(?{'=' if found[1] == '&&' else '!'}{found[2]}){rest}"
    return f"(?:(?!{both})(?s:.))" if is_negated else f"(?:{both})"


def _relax(tokens: list[str]) -> list[str]:
    relaxed, n = [], 0
    while n < len(tokens):
        token = tokens[n]
        if token in LOOKAROUNDS:
            n = _closing(tokens, n)
        elif BACKREFERENCE.fullmatch(token):
            relaxed.append("(?s:.*)")
        elif QUANTIFIER.fullmatch(token):
            relaxed.append(token[0] + token[1:].removesuffix("+"))
        elif token not in (r"\b", r"\B"):
            relaxed.append("(?:" if token == "(?>" else token)
        n += 1
    return relaxed


def _leading_lookaheads(tokens: list[str]) -> list[str]:
    """Return `^a` and `^b` for `^(?=a)(?=b)c`. llguidance can enforce them as further patterns."""
    lookaheads, n = [], 1
    while tokens[:1] == ["^"] and n < len(tokens) and tokens[n] in ("(?=", "(?!"):
        end = _closing(tokens, n)
        if tokens[n] == "(?=":
            lookaheads.append(f"^(?:{''.join(_relax(tokens[n + 1 : end]))})")
        n = end + 1
    # They need not hold if the last is optional, or if the pattern has another alternative.
    if n < len(tokens) and QUANTIFIER.fullmatch(tokens[n]):
        return []
    while n < len(tokens) and tokens[n] != "|":
        n = _closing(tokens, n) + 1
    return lookaheads if n >= len(tokens) else []


def _closing(tokens: list[str], start: int) -> int:
    """Return the index of the token that closes the group at `start`, or `start` if it is none."""
    depth = 0
    for n in range(start, len(tokens)):
        depth += tokens[n].startswith("(") - (tokens[n][0] in "()" and tokens[n].endswith(")"))
        if depth <= 0:
            return n
    return len(tokens)
