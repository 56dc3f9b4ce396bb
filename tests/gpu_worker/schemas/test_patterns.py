"""Regexes mean the same to the grammar and to the check, and their errors are whole."""

import json

import pytest
from llguidance import LLTokenizer

from benchmarks.structured.walks import compile_rule
from gpu_worker.engine.errors import RequestError
from gpu_worker.engine.grammars.constraint import Constraint
from gpu_worker.text.schemas import SchemaCache, regex_rule

BYTES = LLTokenizer("byte")


def fits(rule, text):
    matcher = compile_rule(rule, BYTES)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("pattern", "right", "wrong", "is_enforced"),
    [
        (r"^\d$", "3", "٣", True),
        (r"^(?!x)\w$", "e", "é", True),
        (r"^[\w-.]+$", "a-b.c", "a/b", True),
        (r"^[\s\S][^\W\d]$", "\na", "\n1", True),
        (r"^[+--]$", ",", ".", True),
        (r"^[^]{2}$", "a\n", "a", True),
        (r"^[^]a]$", "b", "]", True),
        (r"^[[]{x}\<\/$", "[{x}</", "[x</", True),
        (r"\Aa{,2}\Z", "aa", "aaa", True),
        (r"^\ud83d\ude00\cJ$", "😀\n", "😀", True),
        (r"^\p{Lu}[[:digit:]]$", "É1", "é1", True),
        (r"^[a-z&&[^x]][a-z--[y]]$", "yx", "xx", True),
        (r"(?i)^ab++$", "ABB", "A", True),
        (r"^\S[\s\S]{1,5000}\pL$", "a é", "a 1", True),
        (r"^(?=.*1)a.$|^b$", "b", "aa", False),
        (r"^(?!admin$)[a-z]+$", "ada", "admin", False),
        (r"(?<=a)b", "ab", "cb", False),
        (r"\bcat\b", "a cat", "scatter", False),
        (r"^(a|b)(?P<n>.)(?P=n)\1$", "axxa", "axya", False),
        (r"^(\d(,|$))+$", "1,2", "12", False),
    ],
)
def test_a_pattern_is_enforced_or_else_checked(pattern, right, wrong, is_enforced):
    prepared = SchemaCache().get({"type": "string", "pattern": pattern}, "schema")
    right, wrong = (json.dumps(text, ensure_ascii=False) for text in (right, wrong))
    assert (fits(prepared.rule, right), fits(prepared.rule, wrong)) == (True, not is_enforced)
    prepared.check(right)
    with pytest.raises(RequestError, match="`pattern` fails"):
        prepared.check(wrong)


def test_the_regex_field_matches_the_whole_answer():
    rule = regex_rule(r"a/\d+", "regex")
    assert [fits(rule, text) for text in ("a/12", "a/", "a/1 ")] == [True, False, False]
    assert fits(regex_rule("", "regex"), "")


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("(a", "the regex is not valid: unclosed group"),
        ("(?=a)b", "lookaheads and lookbehinds are not supported"),
        (r"a\b", "word boundaries are not supported"),
        ("a^b", "`^` and `$` are supported only at the ends of a pattern"),
        (r"[^\s\S]", "no text can match it"),
        ("\ud800", "it has half of a surrogate pair"),
        pytest.param(r"\w?" * 2700, "it has over 500 groups, lookarounds and repeats", id="long"),
    ],
)
def test_a_refused_regex_names_its_field_and_the_cause(pattern, cause):
    with pytest.raises(RequestError) as caught:
        regex_rule(pattern, "guided_regex")
    message = f"The output format cannot be enforced: guided_regex: {cause}."
    assert (caught.value.code, caught.value.message) == ("invalid_grammar", message)


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("/a{2,1}/", "the regex is not valid: invalid repetition count range"),
        ('%json {"$ref": "#"}', "no token can continue the answer"),
        ('%json {"type": "banana"}', "Invalid type: banana."),
    ],
)
def test_an_error_in_the_engine_gives_its_cause(rule, cause):
    constraint = Constraint(compile_rule(rule, BYTES), None, frozenset())
    constraint.allowed_after([])
    assert constraint.error.message.startswith(f"The output format cannot be enforced: {cause}")
