"""A listed word starts with its canonical token, so that a common prefix cannot choose a label."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher
from transformers import AutoTokenizer

from gpu_worker.engine.backends.cpu.backend import CpuBackend
from gpu_worker.engine.grammars.compiler import GrammarCompiler
from gpu_worker.engine.request import Request, Sampling
from tests.support.engines import generate, load_model, new_engine
from tests.support.tiny_model import BOS, EOS, save_tokenizer, save_weights

# "Nile" is spelt N, ile, although Ni is a token. Ġ is a space, and Ã© is é.
MERGES = [
    *(("i", "l"), ("il", "e"), ("N", "i"), ("A", "s"), ("i", "a"), ("As", "ia"), ("A", "f")),
    *(("r", "i"), ("c", "a"), ("ri", "ca"), ("Af", "rica"), ("a", "a"), ("Ġ", "a"), ("Ġa", "a")),
    ("Ã", "©"),
]
ENDS = frozenset({EOS})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("merges")
    save_weights(folder, vocab_size=259 + len(MERGES))
    save_tokenizer(folder, merges=MERGES)
    return folder


@pytest.fixture(scope="module")
def vocabulary(folder):
    return GrammarCompiler(folder, 0)._load_tokenizer(ENDS)


@pytest.fixture(scope="module")
def constrain(folder):
    compiler = GrammarCompiler(folder, 0)
    return lambda grammar: compiler._compile(grammar, ENDS)


def choice(*options):
    return f"start: X\nX: {' | '.join(json.dumps(text, ensure_ascii=False) for text in options)}"


def tokens_in(mask):
    return {token for token in range(8 * len(mask)) if mask[token // 8] >> token % 8 & 1}


@pytest.mark.parametrize(
    ("grammar", "answer"),
    [
        (choice("Asia", "Africa"), "Africa"),
        ("start: /In (Asia|Africa)[.]/", "In Africa."),
        ('start: %json {"enum": ["Asia", "Africa"]}', '"Africa"'),
        (choice("Asia", "Africa", "As"), "As"),
    ],
)
def test_a_likely_prefix_does_not_choose_the_label(folder, grammar, answer):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ranked = tokenizer.convert_tokens_to_ids(["As", "Africa", "</s>"])
    sampling = Sampling(temperature=0, logit_bias=tuple(zip(ranked, (90, 60, 30), strict=True)))
    engine = new_engine(load_model(folder, CpuBackend(torch.float32)), tokenizer=folder)
    requests = [Request(str(n), [5, 6], 20, sampling, ENDS, grammar=grammar) for n in range(2)]
    answers, _ = generate(engine, requests)
    assert tokenizer.batch_decode(answers, skip_special_tokens=True) == [answer] * 2


def test_the_canonical_token_need_not_be_the_longest(constrain, vocabulary):
    allowed = tokens_in(constrain(choice("Nile", "Asia")).allowed_after([]))
    assert {vocabulary.decode_str([token]) for token in allowed} == {"N", "Asia"}


PIECES = st.sampled_from(["A", "As", "ia", "Af", "rica", "N", "i", "le", "a", " ", "é", "_", "1"])


@given(st.sets(st.lists(PIECES, min_size=1, max_size=5).map("".join), min_size=1, max_size=8))
def test_every_option_can_still_be_written(constrain, vocabulary, options):
    constraint = constrain(choice(*sorted(options)))

    def answers_after(start):
        for token in tokens_in(constraint.allowed_after(start)):
            if token == EOS:
                yield vocabulary.decode_str(start)
            else:
                yield from answers_after([*start, token])

    assert set(answers_after([])) == options


@pytest.mark.parametrize(
    "pattern", ["(?s:.*)", "[a-zA-Z]+", "[Aafs]{8}", "[Aa]{30}", "[A-Z][a-z][0-9A-Z][a-m]"]
)
def test_words_too_many_to_list_keep_every_spelling(constrain, vocabulary, pattern):
    grammar = f"start: /{pattern}/"
    assert constrain(grammar).allowed_after([]) == LLMatcher(vocabulary, grammar).compute_bitmask()


@pytest.mark.parametrize(
    "rules", ["<[{As}]> | <[{Asia}]>", "<[{As}-{Asia}]>", 'x "."\nx[max_tokens=1]: /As|Asia/']
)
def test_a_grammar_about_tokens_keeps_every_spelling(constrain, vocabulary, rules):
    ids = {word: vocabulary.tokenize_str(word)[0] for word in ("As", "Asia")}
    allowed = constrain(f"start: {rules.format(**ids)}").allowed_after([])
    assert set(ids.values()) <= tokens_in(allowed)


def test_labels_after_a_tag_are_narrowed(constrain, vocabulary):
    constraint = constrain(f'start: <[{BOS}]> ("Asia" | "Africa")')
    allowed = tokens_in(constraint.allowed_after([BOS]))
    assert {vocabulary.decode_str([token]) for token in allowed} == {"Asia", "Africa"}


def test_a_dead_end_in_one_option_does_not_fail_the_others(constrain, vocabulary):
    constraint = constrain('start: "Asia" | "Africa" endless\nendless: endless "x"')
    assert set(vocabulary.tokenize_str("Asia")) <= tokens_in(constraint.allowed_after([]))
    assert constraint.error is None
