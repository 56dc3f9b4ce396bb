"""From a body to a prompt, and from tokens to a response, with real tokenizers."""

import shutil
from dataclasses import replace

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from gpu_worker.answer import Answer, LoadedModel
from gpu_worker.detokenizer import Detokenizer
from gpu_worker.engine.errors import RequestError, SetupError
from gpu_worker.engine.request import Output
from gpu_worker.fingerprint import fingerprint
from gpu_worker.tokenizer import Tokenizer
from jobs.claims import Attempt, Checkpoint, Claim
from jobs.job import Tier
from tests.support.client import chat
from tests.support.tiny_model import BOS, END_OF_TURN, EOS, save_weights


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer(tiny_model, max_context=500)


def begin(tokenizer, body, default_max_tokens=None, checkpoint=None):
    endpoint = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
    claim = Claim(Attempt("job_1", 1), "tenant", endpoint, Tier.NORMAL, body, 0, checkpoint)
    return Answer(claim, LoadedModel("tiny", "fp_1", tokenizer, 500, default_max_tokens))


def respond(tokenizer, body, text, *, end_token=None):
    """The response if the engine were to generate `text`."""
    answer, tokens = begin(tokenizer, body), tokenizer.encode_text(text)[1:]
    outputs = [(token, None) for token in tokens]
    outputs[-1:] = [outputs[-1], (end_token, "stop")] if end_token else [(tokens[-1], "length")]
    for token, reason in outputs:
        if response := answer.take(Output(answer.request.id, token, reason, 0)):
            (choice,) = response["choices"]
            return choice["text"], choice["finish_reason"], response["usage"]["completion_tokens"]
    raise AssertionError("the answer never ended")


@pytest.mark.parametrize(
    ("stop", "text", "expected"),
    [
        ("END", "one ENDtwo", ("one ", "stop", 7)),
        (["xyz", "🙂!"], "a🙂?🙂!b", ("a🙂?", "stop", 11)),
        (["bc", "abc"], "_abc_", ("_", "stop", 4)),
        ("END", "END", ("", "stop", 3)),
        ("END", "one EN", ("one EN", "length", 6)),
        ("Go", "on", ("on", "length", 2)),
    ],
)
def test_the_text_is_cut_exactly_before_a_stop_string(tokenizer, stop, text, expected):
    assert respond(tokenizer, {"prompt": "Go G", "stop": stop}, text) == expected


def test_an_end_token_is_counted_and_not_shown(tokenizer):
    ordinary_token = tokenizer.encode_text("!")[1]
    assert respond(tokenizer, {"prompt": "x"}, "hi", end_token=ordinary_token) == ("hi", "stop", 3)


def test_every_end_token_of_the_model_counts(tokenizer):
    assert begin(tokenizer, chat()).request.end_tokens == {EOS, END_OF_TURN}
    assert begin(tokenizer, chat(ignore_eos=True)).request.end_tokens == set()


@pytest.mark.parametrize("body", [chat(), {"prompt": "Hello"}, {"prompt": "<s>Hello"}])
def test_a_prompt_has_one_bos(tokenizer, body):
    prompt = begin(tokenizer, body).request.prompt
    assert (prompt[0], prompt.count(BOS)) == (BOS, 1)


def test_text_parts_are_the_same_as_the_string(tokenizer):
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    assert begin(tokenizer, chat(parts)).request.prompt == begin(tokenizer, chat()).request.prompt


@pytest.mark.parametrize(
    ("body", "default", "expected"),
    [
        (chat(max_completion_tokens=7), 99, 7),
        (chat(max_tokens=8), 99, 8),
        (chat(max_tokens=None), 99, 99),
        (chat(), None, 500 - len("_user: Hello_assistant: ")),
        ({"prompt": "x"}, None, 16),
    ],
)
def test_the_limit_on_the_answer(tokenizer, body, default, expected):
    assert begin(tokenizer, body, default).request.max_tokens == expected


def test_requests_without_a_seed_get_different_ones(tokenizer):
    assert len({begin(tokenizer, chat()).request.sampling.seed for _ in range(3)}) == 3
    assert begin(tokenizer, chat(seed=0)).request.sampling.seed == 0


def test_a_huge_prompt_is_refused_before_it_is_tokenised(tokenizer):
    with pytest.raises(RequestError, match="characters, and the context holds 500"):
        begin(tokenizer, chat("x" * 10**6))


def test_a_model_without_a_chat_template_says_so(tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    with pytest.raises(RequestError, match="use /v1/completions"):
        begin(Tokenizer(tmp_path / "base", 500), chat())


def test_a_tokenizer_without_its_vocabulary_is_refused(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    with pytest.raises(SetupError, match="no vocabulary"):
        Tokenizer(tmp_path, 100)


def sentencepiece_like():
    """As Llama 2's: it drops a text's first space, and spells rare characters in bytes."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True)
    )
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    steps = tokenizers.decoders
    tokenizer.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    return (lambda text: tokenizer.encode(text).ids), tokenizer.decode


def read_piece_by_piece(detokenizer, tokens):
    text = ""
    for token in tokens:
        detokenizer.append(token)
        text += detokenizer.read(final=False)
    return text + detokenizer.read(final=True)


texts = st.text("ab é日🙂\n", max_size=12)


@given(prompt=texts, answer=texts)
def test_an_answer_continues_its_prompt_whole(tokenizer, prompt, answer):
    bytewise = (lambda text: tokenizer.encode_text(text)[1:]), tokenizer.decode
    for encode, decode in (bytewise, sentencepiece_like()):
        detokenizer = Detokenizer(decode, continues=encode(f"a{prompt}"))
        assert read_piece_by_piece(detokenizer, encode(answer)) == answer


@given(st.lists(st.integers(0, 258), max_size=30))
def test_any_tokens_read_as_if_decoded_at_once(tokenizer, tokens):
    detokenizer = Detokenizer(tokenizer.decode, continues=[])
    assert read_piece_by_piece(detokenizer, tokens) == tokenizer.decode(tokens)


def test_an_answer_goes_on_from_its_checkpoint_within_a_character_and_a_stop_string(tokenizer):
    body, tokens = {"prompt": "x", "stop": "🙂!"}, tokenizer.encode_text("a🙂!")[1:]
    first = begin(tokenizer, body)
    for token in tokens[:3]:
        first.take(Output(first.request.id, token, None, 0))
    second = begin(tokenizer, body, checkpoint=first.take_checkpoint())
    assert (first.take_checkpoint(), second.take_checkpoint()) == (None, None)
    assert second.request == replace(first.request, generated=tokens[:3])  # with the same seed
    *_, response = (second.take(Output(second.request.id, t, None, 0)) for t in tokens[3:])
    assert (response["choices"][0]["text"], response["usage"]["completion_tokens"]) == ("a", 6)


@pytest.mark.parametrize(
    "checkpoint",
    [Checkpoint("fp_other", 1, [9]), Checkpoint("fp_1", 1, [9] * 498)],
    ids=["other weights", "no room to go on"],
)
def test_a_checkpoint_that_does_not_suit_the_worker_is_left_out(tokenizer, checkpoint):
    body = {"prompt": "x", "max_tokens": 1000}
    assert begin(tokenizer, body, checkpoint=checkpoint).request.generated == []


def test_the_fingerprint_follows_the_weights_and_not_their_folder(tiny_model, tmp_path):
    copy = shutil.copytree(tiny_model, tmp_path / "copy")
    assert fingerprint(copy) == fingerprint(tiny_model) != fingerprint(tiny_model, "int8")
    save_weights(copy, initializer_range=0.1)
    shutil.copy(tiny_model / "config.json", copy)
    assert fingerprint(copy) != fingerprint(tiny_model)
