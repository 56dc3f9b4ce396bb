"""Tests of how a request body becomes a prompt, and generated tokens become a response."""

import json
import shutil
from dataclasses import replace

import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpu_worker.engine.backends.reference import ReferenceBackend
from gpu_worker.engine.errors import RequestError, SetupError
from gpu_worker.engine.options import EngineOptions
from gpu_worker.engine.request import Logprobs, Output
from gpu_worker.runtime.model_source import fingerprint
from gpu_worker.text.detokenizer import Detokenizer
from gpu_worker.text.loaded_model import read_defaults
from gpu_worker.text.tokenizer import Tokenizer
from jobs.model.attempt import Checkpoint, ChoiceProgress
from tests.support.answers import begin, play, run_on
from tests.support.api_client import chat
from tests.support.engines import load_model, new_engine
from tests.support.tiny_model import BOS, END_OF_TURN, EOS, save_weights


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer(tiny_model, max_context=500)


def respond(tokenizer, body, text, *, end_token=None):
    """Return the text, finish reason and token count that result if the engine generates `text`."""
    play(answer := begin(tokenizer, body), tokenizer.encode_text(text)[1:], end_token)
    (choice,), usage = answer.response()["choices"], answer.response()["usage"]
    return choice["text"], choice["finish_reason"], usage["completion_tokens"]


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


def test_a_stop_token_ends_the_answer_and_is_not_shown(tokenizer):
    body = {"prompt": "x", "stop_token_ids": tokenizer.encode_chat("!")}
    assert respond(tokenizer, body, "hi!there") == ("hi", "stop", 3)


def test_nothing_ends_an_answer_before_min_tokens(tokenizer, tiny_model):
    model = load_model(tiny_model, ReferenceBackend(torch.device("cpu"), torch.float32))
    stop, letter = tokenizer.encode_chat("!a")
    body = {"prompt": "x", "temperature": 0, "stop": "aa", "stop_token_ids": [stop]}
    body["logit_bias"] = {str(EOS): 100, str(stop): 80, str(letter): 60}
    run_on(new_engine(model), answer := begin(tokenizer, body | {"min_tokens": 4}))
    (choice,) = answer.response()["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("aaaa", "stop")


@pytest.mark.parametrize("other", [{"max_tokens": 3}, {"choice": ["a"]}], ids=str)
def test_a_min_tokens_that_cannot_be_met_is_refused(tokenizer, other):
    with pytest.raises(RequestError, match="min_tokens"):
        begin(tokenizer, chat(min_tokens=4, **other))


def test_an_end_token_is_counted_and_not_shown(tokenizer):
    ordinary_token = tokenizer.encode_text("!")[1]
    assert respond(tokenizer, {"prompt": "x"}, "hi", end_token=ordinary_token) == ("hi", "stop", 3)


def test_every_end_token_of_the_model_ends_a_request_unless_eos_is_ignored(tokenizer):
    assert begin(tokenizer, chat()).requests[0].end_tokens == {EOS, END_OF_TURN}
    assert begin(tokenizer, chat(ignore_eos=True)).requests[0].end_tokens == set()


@pytest.mark.parametrize("body", [chat(), {"prompt": "Hello"}, {"prompt": "<s>Hello"}])
def test_a_prompt_has_one_bos(tokenizer, body):
    prompt = begin(tokenizer, body).requests[0].prompt
    assert (prompt[0], prompt.count(BOS)) == (BOS, 1)


def test_text_parts_are_joined_by_a_newline(tokenizer):
    parts = [{"type": "text", "text": "Summarise this"}, {"type": "text", "text": "The Nile"}]
    assert (
        begin(tokenizer, chat(parts)).requests[0].prompt
        == begin(tokenizer, chat("Summarise this\nThe Nile")).requests[0].prompt
    )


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
def test_max_tokens_comes_from_the_body_or_else_a_default(tokenizer, body, default, expected):
    assert begin(tokenizer, body, default).requests[0].max_tokens == expected


def test_requests_without_a_seed_get_different_seeds(tokenizer):
    assert len({begin(tokenizer, chat()).requests[0].sampling.seed for _ in range(3)}) == 3
    assert begin(tokenizer, chat(seed=0)).requests[0].sampling.seed == 0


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
    """Return `encode` and `decode` for a tokenizer that behaves like Llama 2's.

    The tokenizer drops the first space of a text, and encodes rare characters as single bytes.
    """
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


def decode_incrementally(detokenizer, tokens):
    text = ""
    for token in tokens:
        detokenizer.append(token)
        text += detokenizer.read(final=False)
    return text + detokenizer.read(final=True)


texts = st.text("ab é日🙂\n", max_size=12)


@given(prompt=texts, answer=texts)
def test_an_answer_decoded_after_its_prompt_loses_no_character(tokenizer, prompt, answer):
    bytewise = (lambda text: tokenizer.encode_text(text)[1:]), tokenizer.decode
    for encode, decode in (bytewise, sentencepiece_like()):
        detokenizer = Detokenizer(decode, continues=encode(f"a{prompt}"))
        assert decode_incrementally(detokenizer, encode(answer)) == answer


@given(st.lists(st.integers(0, 258), max_size=30))
def test_incremental_decoding_matches_decoding_at_once(tokenizer, tokens):
    detokenizer = Detokenizer(tokenizer.decode, continues=[])
    assert decode_incrementally(detokenizer, tokens) == tokenizer.decode(tokens)


def test_an_answer_resumes_from_a_checkpoint_within_a_character_and_a_stop_string(tokenizer):
    body, tokens = {"prompt": "x", "stop": "🙂!"}, tokenizer.encode_text("a🙂!")[1:]
    first = begin(tokenizer, body)
    for token in tokens[:3]:
        first.add_output(Output(first.requests[0].id, token, None, 0))
    second = begin(tokenizer, body, checkpoint=first.take_checkpoint())
    assert (first.take_checkpoint(), second.take_checkpoint()) == (None, None)
    # The resumed request differs only in its generated tokens, so it has the same seed too.
    assert second.requests[0] == replace(first.requests[0], generated=tokens[:3])
    play(second, [*tokens[3:], 9])
    response = second.response()
    assert (response["choices"][0]["text"], response["usage"]["completion_tokens"]) == ("a", 6)


@pytest.mark.parametrize(
    "checkpoint",
    [
        Checkpoint("fp_other", 1, [ChoiceProgress(0, [9])]),
        Checkpoint("fp_1", 1, [ChoiceProgress(0, [9] * 498)]),
    ],
    ids=["other weights", "context is full"],
)
def test_a_checkpoint_that_the_worker_cannot_continue_is_ignored(tokenizer, checkpoint):
    body = {"prompt": "x", "max_tokens": 1000}
    assert begin(tokenizer, body, checkpoint=checkpoint).requests[0].generated == []


def test_the_fingerprint_follows_the_weights_and_not_their_folder(tiny_model, tmp_path):
    copy = shutil.copytree(tiny_model, tmp_path / "copy")
    assert fingerprint(copy) == fingerprint(tiny_model, EngineOptions(tensor_parallel=2))
    roundings = [{}, {"quantize": "int8"}, {"quantize": "w8a8"}, {"kv_dtype": "int8"}]
    assert len({fingerprint(copy, EngineOptions(**each)) for each in roundings}) == 4
    save_weights(copy, initializer_range=0.1)
    shutil.copy(tiny_model / "config.json", copy)
    assert fingerprint(copy) != fingerprint(tiny_model)


def test_the_fingerprint_follows_the_template_for_tools(tiny_model, tmp_path):
    copy = shutil.copytree(tiny_model, tmp_path / "copy")
    (copy / "additional_chat_templates").mkdir()
    (template := copy / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    with_tools = fingerprint(copy)
    template.rename(template.with_stem("rag"))
    assert len({with_tools, fingerprint(copy), fingerprint(tiny_model)}) == 3


@given(
    text=st.text("ab🙂é!", min_size=1, max_size=10),
    stored=st.integers(0, 10),
    ends=st.sampled_from([None, EOS]),
)
def test_a_stream_resumes_from_any_delta_with_no_gap_or_repeat(tokenizer, text, stored, ends):
    body = {"prompt": "x", "stop": ["ab!", "🙂🙂"], "stream": True, "echo": True, "max_tokens": 99}
    tokens = tokenizer.encode_chat(text)
    deltas = play(first := begin(tokenizer, body | {"seed": 1}), tokens, ends)
    (choice,) = first.response()["choices"]
    assert "".join(delta.content["text"] for delta in deltas) == choice["text"]

    second = begin(tokenizer, body | {"seed": 1}, streamed=deltas[:stored])
    rest = second.requests and play(second, tokens[len(second.requests[0].generated) :], ends)
    assert deltas[:stored] + rest == deltas
    assert second.response() | {"created": 0} == first.response() | {"created": 0}


def test_a_stream_is_never_started_again_on_other_weights(tokenizer):
    body = {"prompt": "x", "stream": True}
    delta, *_ = play(begin(tokenizer, body), tokenizer.encode_chat("abc"))
    foreign = delta._replace(checkpoint=delta.checkpoint._replace(weights="fp_other"))
    with pytest.raises(RequestError, match="stream_interrupted"):
        begin(tokenizer, body, streamed=[foreign])


def test_a_checkpoint_keeps_finished_choices_and_logprobs(tokenizer):
    body, a = {"prompt": ["x", "y"], "logprobs": 0, "echo": True}, tokenizer.encode_chat("a")[0]
    first, scores = begin(tokenizer, body), (Logprobs(-1.0, []), Logprobs(-2.0, []))
    for request, reason in zip(first.requests, ("length", None), strict=True):
        first.add_output(Output(request.id, a, reason, 0, scores))
    stored = json.loads(json.dumps(first.take_checkpoint()))
    second = begin(tokenizer, body, checkpoint=Checkpoint.read(stored))
    (request,) = second.requests
    assert request == replace(first.requests[1], id=request.id, generated=[a], scores_prompt=False)
    second.add_output(Output(second.requests[0].id, a, "length", 0, (Logprobs(-3.0, []),)))
    assert [(c["text"], c["logprobs"]["token_logprobs"]) for c in second.response()["choices"]] == [
        ("xa", [None, -1, -2]),
        ("yaa", [None, -1, -2, -3]),
    ]


def test_a_checkpoint_of_bare_tokens_resumes(tokenizer):
    (request,) = begin(tokenizer, chat(), checkpoint=Checkpoint.read(["fp_1", 7, [9, 8]])).requests
    assert (request.generated, request.sampling.seed) == ([9, 8], 7)


@pytest.mark.parametrize(
    ("config", "body", "expected"),
    [
        ({}, {}, (1, 0, 1)),
        ({"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1}, {}, (0.6, 20, 1.1)),
        ({"temperature": 0.6, "top_k": 20}, {"temperature": 1, "top_k": 0}, (1, 0, 1)),
        ({"temperature": 0.6, "do_sample": False}, {}, (0, 0, 1)),
        ({"temperature": "hot", "top_k": 5, "repetition_penalty": None}, {}, (1, 5, 1)),
    ],
)
def test_generation_config_supplies_the_sampling_defaults(
    tokenizer, tmp_path, config, body, expected
):
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    (request,) = begin(tokenizer, {"prompt": "x"} | body, defaults=read_defaults(tmp_path)).requests
    sampling = request.sampling
    assert (sampling.temperature, sampling.top_k, sampling.repetition_penalty) == expected


def test_settings_that_are_ignored_are_named(tmp_path, caplog):
    config = {"num_beams": 4, "suppress_tokens": [7], "typical_p": 1.0, "bad_words_ids": []}
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    assert read_defaults(tmp_path) == {}
    assert {message.split()[0] for message in caplog.messages} == {"num_beams", "suppress_tokens"}


def logprobs_for(tokenizer, body, text):
    answer = begin(tokenizer, body | {"logprobs": 0})
    (request,), tokens = answer.requests, tokenizer.encode_chat(text)
    first = len(request.prompt) if request.scores_prompt else 1
    for number, token in enumerate(tokens, 1):
        logprobs = (Logprobs(-1.0, []),) * (first if number == 1 else 1)
        if answer.unfinished:
            answer.add_output(
                Output(request.id, token, "length" if number == len(tokens) else None, 0, logprobs)
            )
    return answer.response()["choices"][0]["logprobs"]


def test_offsets_count_special_tokens_that_were_typed(tokenizer):
    found = logprobs_for(tokenizer, {"prompt": "a<|end|>b", "echo": True}, "c")
    assert found["text_offset"] == [0, 0, 1, 8, 9]


def test_a_stop_string_has_no_logprobs(tokenizer):
    assert logprobs_for(tokenizer, {"prompt": "x", "stop": "END"}, "abENDc")["tokens"] == ["a", "b"]


@pytest.mark.parametrize("piece", ["<s>", "\N{REPLACEMENT CHARACTER}"])
def test_a_run_that_yields_no_text_is_not_decoded_over_and_over(tokenizer, piece):
    lengths, tokens = [], tokenizer.encode_chat(f"{piece * 100}🙂" * 2)

    def decode(tokens):
        lengths.append(len(tokens))
        return tokenizer.decode(tokens)

    assert decode_incrementally(Detokenizer(decode, []), tokens) == tokenizer.decode(tokens)
    assert max(lengths) < 50


def test_max_tokens_is_capped_so_that_the_result_can_be_stored(tokenizer):
    body = chat(n=128, logprobs=True, top_logprobs=20)
    assert begin(tokenizer, body).requests[0].max_tokens == 500_000 // 21 // 128
    with pytest.raises(RequestError, match="holds 23,809 tokens"):
        begin(tokenizer, body | {"max_tokens": 200})


def test_parallel_tool_calls_is_ignored_without_tools(tokenizer):
    assert begin(tokenizer, chat(parallel_tool_calls="false")).requests
