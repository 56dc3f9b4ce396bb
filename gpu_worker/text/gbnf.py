"""Translates a grammar from GBNF, which vLLM and llama.cpp take, into llguidance's Lark syntax.

Lark reads the longest lexeme that it can, and GBNF has no lexemes. The meaning is kept by making
the whole grammar one lexeme or, if it is recursive, by making each character a lexeme.
"""

import contextlib
import graphlib
import re

DEFINITION = re.compile(r"\s*[\w-]+\s*::=")
GBNF_TOKEN = re.compile(
    r"""(?P<space>\s+|\#.*) | (?P<defined>[\w-]+)\s*::= | (?P<name>[\w-]+)
    | "(?P<literal>(?:[^"\\]|\\.)*)" | \[(?P<characters>(?:[^\]\\]|\\.)+)\] | (?P<any>\.)
    | (?P<operator>[()|*+?]|\{[ 0-9,]+\}) | (?P<unknown>.)""",
    re.X,
)
CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|.", re.S)
ESCAPES = {r"\n": "\n", r"\r": "\r", r"\t": "\t"}


def is_gbnf(grammar: str) -> bool:
    return any(map(DEFINITION.match, grammar.splitlines()))


def gbnf_to_lark(grammar: str) -> str:
    """Return the same grammar in Lark's syntax, or raise ValueError with the cause."""
    rules = _read_rules(grammar)
    uses = {name: {t["name"] for t in tokens if t["name"]} for name, tokens in rules.items()}
    if undefined := {"root"}.union(*uses.values()) - rules.keys():
        raise ValueError(f"it has no rule named {min(undefined):.100}")
    prefix = "rule"
    with contextlib.suppress(graphlib.CycleError):
        graphlib.TopologicalSorter(uses).prepare()
        prefix = "LEXEME"  # Lark takes a name in capitals for a lexeme.
    names = {name: f"{prefix}_{number}" for number, name in enumerate(rules)}
    lines = (f"{names[name]}: {_translate(tokens, names)}" for name, tokens in rules.items())
    return "\n".join([f"start: {names['root']}", *lines])


def _read_rules(grammar: str) -> dict[str, list[re.Match[str]]]:
    rules: dict[str, list[re.Match[str]]] = {}
    tokens = None
    for token in GBNF_TOKEN.finditer(grammar):
        if token["defined"] and token["defined"] not in rules:
            tokens = rules[token["defined"]] = []
        elif token["space"]:
            continue
        elif tokens is None or token["unknown"] or token["defined"]:
            line = grammar.count("\n", 0, token.start()) + 1
            raise ValueError(f"{token[0]!r:.100} is out of place on line {line}")
        else:
            tokens.append(token)
    return rules


def _translate(tokens: list[re.Match[str]], names: dict[str, str]) -> str:
    pieces = ["("]
    for token in [*tokens, None]:
        piece = _piece(token, names) if token else ")"
        # GBNF leaves an empty alternative blank.
        pieces += ['""', piece] if pieces[-1] in "(|" and piece in "|)" else [piece]
    return " ".join(pieces)


def _piece(token: re.Match[str], names: dict[str, str]) -> str:
    match token.lastgroup:
        case "name":
            return names[token[0]]
        case "literal":
            each = [f"/{_escape(character)}/" for character in CHARACTER.findall(token["literal"])]
            return f"({' '.join(each)})" if each else '""'
        case "characters":
            listed = CHARACTER.findall(token["characters"])
            negation = listed.pop(0) if listed[0] == "^" else ""
            # A hyphen between two characters marks a range.
            inner = range(1, len(listed) - 1)
            each = [c if c == "-" and at in inner else _escape(c) for at, c in enumerate(listed)]
            return f"/[{negation}{''.join(each)}]/"
        case "any":
            return "/(?s:.)/"
    return token[0].replace(" ", "")


def _escape(written: str) -> str:
    """Return a regex for one character, which may be written as an escape."""
    if len(written) > 2:
        return f"\\x{{{written[2:]}}}"
    character = ESCAPES.get(written, written[-1])
    return character if character.isalnum() else f"\\x{{{ord(character):x}}}"
