"""A grammar in GBNF keeps its meaning in llguidance's syntax."""

import re

import pytest
from llguidance import LLMatcher, LLTokenizer

from gpu_worker.text.gbnf import gbnf_to_lark, is_gbnf


@pytest.mark.parametrize(
    ("grammar", "allowed", "forbidden"),
    [
        (r'root ::= "d\u00e9face" "\x41" "\"#/\\\n"', 'défaceA"#/\\\n', "d\ue9face"),
        ('root ::= stem "s"\nstem ::= [a-z]+', "yes", "yet"),
        ('root ::= "(" root ")" | stem "s"\nstem ::= [a-z]+', "((yes))", "(yes"),
        ('# A comment.\nroot ::= start\n  | "b"\nstart ::= "ab"{ 2,3 }', "abab", "abb"),
        ('root ::= a-b "x"\na-b ::= | " " | ()', "x", "  x"),
        (r"root ::= [^a-c\]&&] [-+] .", "é-\n", "b-x"),
    ],
)
def test_a_grammar_allows_the_same_texts(grammar, allowed, forbidden):
    assert is_gbnf(grammar)

    def accepts(text):
        matcher = LLMatcher(LLTokenizer("byte"), gbnf_to_lark(grammar), log_level=0)
        assert not matcher.get_error()
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    assert accepts(allowed)
    assert not accepts(forbidden)


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('start ::= "a"', "no rule named root"),
        ("root ::= gone", "no rule named gone"),
        ('root ::= "a"\nroot ::= "b"', "'root ::=' is out of place on line 2"),
        ('root ::= "a', "'\"' is out of place on line 1"),
    ],
)
def test_a_faulty_grammar_is_refused_with_its_cause(grammar, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        gbnf_to_lark(grammar)


def test_lark_is_not_taken_for_gbnf():
    assert not is_gbnf('start: "a ::= b"')
