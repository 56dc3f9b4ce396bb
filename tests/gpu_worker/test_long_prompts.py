"""An over-long prompt is tokenized only as far as the context goes, and others are unchanged."""

from unittest.mock import Mock

import pytest

from gpu_worker.engine.config.tokenizer import load_tokenizer
from gpu_worker.engine.errors import RequestError
from gpu_worker.runtime.model_source import ModelSource
from gpu_worker.text import begin_answer, tokenization
from gpu_worker.text.encoder_settings import EncoderSettings
from gpu_worker.text.loaded_model import LoadedModel
from gpu_worker.text.tokenizer import LARGE_TEXT_BYTES, MAX_WINDOW, Tokenizer
from jobs.model.attempt import Attempt, Claim
from jobs.model.job import Tier
from tests.support.api_client import chat
from tests.support.tiny_model import save_tokenizer

CONTEXT = 4096
UNITS = ["The mill stands by the weir. ", "millweir", "日本の川", "a", "-", " ", "\n", "123", "<s>"]
BODIES = {
    "chat": ("/v1/chat/completions", chat),
    "completions": ("/v1/completions", lambda text: {"prompt": ["Hello", text, text]}),
    "responses": ("/v1/responses", lambda text: {"input": text}),
    "tokenize": ("/tokenize", lambda text: {"prompt": text}),
    "tokenize messages": ("/tokenize", lambda text: {"messages": chat(text)["messages"]}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A vocabulary with tokens of up to 128 characters, so that length alone says little."""
    folder = tmp_path_factory.mktemp("runs")
    merges = [(run, run) for n in range(7) for run in ("-" * 2**n, "Ġ" * 2**n)]
    save_tokenizer(folder, merges=[*merges, ("a", "a"), ("1", "2"), ("12", "3")])
    return folder


@pytest.fixture
def tokenizer(folder):
    return Tokenizer(folder, CONTEXT)


@pytest.fixture
def lengths(tokenizer, monkeypatch):
    """Record the length of each text that the tokenizers library is given."""
    lengths, backend = [], tokenizer._tokenizer.backend_tokenizer

    class Recorder:
        def __getattr__(self, name):
            return getattr(backend, name)

        def encode_batch(self, texts, **options):
            lengths.extend(map(len, texts))
            return backend.encode_batch(texts, **options)

    monkeypatch.setattr(tokenizer._tokenizer, "_tokenizer", Recorder())
    return lengths


def begin(tokenizer, endpoint, body, **model):
    claim = Claim(Attempt("job_1", 1), "tenant", endpoint, Tier.LOW, body)
    return begin_answer(claim, LoadedModel("tiny", "fp_1", tokenizer, CONTEXT, **model))


@pytest.mark.parametrize(("kind", "unit"), list(zip(BODIES, UNITS[:4] * 2, strict=False)))
def test_tokenizing_stops_once_a_prompt_cannot_fit(tokenizer, lengths, monkeypatch, kind, unit):
    monkeypatch.setattr(tokenization, "MAX_COUNTED_TOKENS", 0)
    endpoint, body_of = BODIES[kind]
    with pytest.raises(RequestError, match="the context holds 4096 tokens"):
        begin(tokenizer, endpoint, body_of(unit * (500_000 // len(unit))))
    assert sum(lengths) < 2 * MAX_WINDOW


def test_the_prompts_after_one_that_is_just_too_long_are_not_tokenized(tokenizer, lengths):
    with pytest.raises(RequestError, match="4097 tokens, and the context holds"):
        begin(tokenizer, "/v1/completions", {"prompt": ["x" * CONTEXT] * 100})
    assert lengths == [CONTEXT]


def test_an_input_to_embed_is_tokenized_only_as_far_as_it_is_used(tokenizer, lengths, folder):
    text = "-" * 100_000 + "The Nile " * 100_000
    body = {"input": text, "truncate": True}
    settings = EncoderSettings(prompts={None: ""}, do_lower_case=False)
    (request,) = begin(tokenizer, "/v1/embeddings", body, encoder=settings).requests
    assert max(lengths) < 100_000 + 2 * MAX_WINDOW
    expected = load_tokenizer(folder).encode(text[:110_000], truncation=True, max_length=CONTEXT)
    assert request.prompt == expected


def test_tokenize_still_counts_a_prompt_that_is_beyond_the_context(tokenizer):
    assert begin(tokenizer, "/tokenize", {"prompt": "x" * 50_000}).response()["count"] == 50_001


@pytest.mark.parametrize("kind", ["tokenize", "tokenize messages"])
def test_tokenize_has_its_own_limit_however_small_the_context(folder, kind):
    tokenizer, (endpoint, body_of) = Tokenizer(folder, 64), BODIES[kind]
    assert begin(tokenizer, endpoint, body_of("x" * 50_000)).response()["count"] > 50_000
    with pytest.raises(RequestError, match="at most 262144 tokens can be counted"):
        begin(tokenizer, endpoint, body_of("x" * 400_000))


def test_only_large_texts_take_turns_with_those_of_other_models(tokenizer, folder, monkeypatch):
    other, was_locked = Tokenizer(folder, CONTEXT), []

    def encode(*_, **__):
        was_locked.append(other._large_text_lock.locked())
        return []

    monkeypatch.setattr(tokenizer._tokenizer, "encode", encode)
    for text in ("-" * 1000, "-" * (LARGE_TEXT_BYTES + 1), "川" * (LARGE_TEXT_BYTES // 2), "-"):
        tokenizer.encode_text(text, limit=2 * LARGE_TEXT_BYTES)
    assert was_locked == [False, True, True, False]


def test_the_large_documents_of_pairs_take_turns_too(tokenizer, monkeypatch):
    was_locked = []

    def encode(texts, **_):
        was_locked.append(tokenizer._large_text_lock.locked())
        return []

    monkeypatch.setattr(tokenizer, "_overflows_at", lambda *_: None)
    monkeypatch.setattr(
        tokenizer, "_tokenizer", Mock(backend_tokenizer=Mock(encode_batch_fast=encode))
    )
    for count in (1, 4):
        tokenizer._encode_leading(["-" * (LARGE_TEXT_BYTES // 2)] * count)
    assert was_locked == [False, True]


@pytest.mark.parametrize(
    "model",
    [
        None,
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.long),
        pytest.param("sentence-transformers/all-MiniLM-L6-v2", marks=pytest.mark.long),
    ],
)
def test_a_prompt_that_just_fits_keeps_its_tokens(folder, model):
    folder = ModelSource.parse(model).fetch(print) if model else folder
    tokenizer, reference = Tokenizer(folder, CONTEXT * 16), load_tokenizer(folder)
    for unit in UNITS:
        text = "x" + unit * (70_000 // len(unit))
        tokens = reference.encode(text, add_special_tokens=False, verbose=False)
        assert tokenizer.encode_chat(text, limit=len(tokens)) == tokens
