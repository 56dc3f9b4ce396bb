"""Reasoning is kept apart from the answer, and always leaves room for it."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpu_worker.engine.backends.reference import ReferenceBackend
from gpu_worker.engine.engine import Engine
from gpu_worker.engine.errors import RequestError
from gpu_worker.engine.overlap import OverlappedEngine
from gpu_worker.engine.request import Output
from gpu_worker.text.reasoning import LINE_BREAK_TOKENS
from gpu_worker.text.tokenizer import Tokenizer
from jobs.model.attempt import Checkpoint, ChoiceProgress
from tests.support import thinking_model, tiny_model
from tests.support.answers import begin, play, prompt_of, run_on
from tests.support.api_client import chat
from tests.support.engines import load_model, new_engine
from tests.support.scripted_model import counts_of
from tests.support.thinking_model import ANSWER, NO_SWITCH, OPEN, REASONING, TAGS, WITH_SWITCH
from tests.support.tiny_model import EOS

LABELS = {"choice": ["no", "yes"]}
TEMPLATES = {"switch": WITH_SWITCH, "open": OPEN, "no switch": NO_SWITCH}
for_each_template = pytest.mark.parametrize("template", TEMPLATES)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return thinking_model.save(tmp_path_factory.mktemp("thinker"))


@pytest.fixture(scope="module")
def engines(folder):
    model = load_model(folder, ReferenceBackend(torch.device("cpu"), torch.float32))
    return {kind: new_engine(model, kind, tokenizer=folder) for kind in (Engine, OverlappedEngine)}


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    def saved(template, tags=TAGS, special=()):
        folder = tmp_path_factory.mktemp("tokenizer")
        tiny_model.save_tokenizer(folder, template, tags, special)
        return Tokenizer(folder, max_context=5000)

    return {name: saved(template) for name, template in TEMPLATES.items()} | {
        "spelt out": saved(NO_SWITCH, [">A", ">\n"]),
        "spelt out, open": saved(OPEN, []),
        "no sign": saved(thinking_model.TURNS, []),
        "special": saved(thinking_model.TURNS, [], ["[THINK]", "[/THINK]"]),
        "never reasons": saved(thinking_model.TURNS + "{{ '\\n' }}"),
    }


def parts_of(answer):
    """Return the reasoning, the content and the finish reason of an answer's first choice."""
    choice = answer.response()["choices"][0]
    message = choice["message"]
    return message["reasoning_content"], message["content"], choice["finish_reason"]


@pytest.fixture
def ask(tokenizers, engines):
    def ask(body, template="switch", engine=Engine, **model):
        run_on(engines[engine], answer := begin(tokenizers[template], body, **model))
        return answer

    return ask


def test_a_grammar_that_starts_before_the_reasoning_gets_the_wrong_label(ask):
    body = {"prompt": "assistant:", "temperature": 0, **LABELS}
    assert ask(body).response()["choices"][0]["text"] == "no"


@for_each_template
@pytest.mark.parametrize("engine", [Engine, OverlappedEngine])
@pytest.mark.parametrize("form", [{}, LABELS, {"regex": "[a-z]{2,3}"}], ids=str)
def test_the_grammar_holds_the_answer_and_not_the_reasoning(ask, template, engine, form):
    assert parts_of(ask(chat(**form), template, engine)) == (REASONING, ANSWER, "stop")


def test_reasoning_is_counted_with_its_tags(ask):
    reasoning = len(REASONING) + len(["<think>", "</think>", "\n"])
    assert counts_of(ask(chat(n=2))) == (2 * reasoning, 2 * (reasoning + len(ANSWER) + 1))


@for_each_template
@pytest.mark.parametrize("form", [{}, LABELS], ids=str)
def test_any_max_tokens_that_fits_the_answer_gives_the_right_label(ask, template, form):
    thoughts = set()
    for limit in (4, 5, 8, 16, 25, 30, 44, 60):
        reasoning, *rest = parts_of(answer := ask(chat(max_tokens=limit, **form), template))
        assert rest == [ANSWER, "stop"]
        assert REASONING.startswith(reasoning or "")
        assert counts_of(answer)[1] <= limit
        thoughts.add(reasoning)
    assert {None, REASONING} < thoughts


@for_each_template
@pytest.mark.parametrize(
    "off",
    [
        {"reasoning_effort": "none"},
        {"reasoning": {"effort": "none"}},
        {"reasoning": {"enabled": False}},
        {"reasoning": {"max_tokens": 0}},
    ],
    ids=str,
)
def test_a_request_turns_reasoning_off(ask, template, off):
    answer = ask(chat(**off, **LABELS), template)
    assert (parts_of(answer), counts_of(answer)) == ((None, ANSWER, "stop"), (0, 4))


def test_a_budget_closes_the_reasoning(ask):
    answer = ask(chat(reasoning={"max_tokens": 20}))
    assert (parts_of(answer), counts_of(answer)) == ((REASONING[:15], ANSWER, "stop"), (19, 23))


@pytest.mark.parametrize(("effort", "budget"), [("minimal", 256), ("low", 1024), ("max", 2000)])
def test_each_effort_has_a_budget(tokenizers, effort, budget):
    tokenizer = tokenizers["open"]
    answer = begin(tokenizer, chat(reasoning_effort=effort, max_tokens=4000), max_length=5000)
    play(answer, tokenizer.encode_chat("a" * 2500), EOS)
    assert counts_of(answer)[0] == budget - LINE_BREAK_TOKENS


@pytest.mark.parametrize(
    ("body", "reasons"),
    [
        ({}, False),
        ({"reasoning_effort": "low"}, True),
        ({"reasoning": {"enabled": True}}, True),
        ({"chat_template_kwargs": {"enable_thinking": True}}, True),
    ],
)
def test_the_operators_default_holds_unless_the_request_chooses(ask, body, reasons):
    reasoning, content, _ = parts_of(ask(chat(**body), reasoning_effort="none"))
    assert (reasoning, content) == (REASONING if reasons else None, ANSWER)


@pytest.mark.parametrize("form", [{}, LABELS], ids=str)
def test_a_model_that_has_the_tags_and_does_not_reason_just_answers(ask, form):
    answer = ask(chat(logprobs=True, **form), "never reasons")
    assert (parts_of(answer), counts_of(answer)) == ((None, ANSWER, "stop"), (0, 4))


@for_each_template
def test_a_bias_is_for_the_answer_alone(ask, tokenizers, template):
    bias = dict.fromkeys(map(str, tokenizers[template].encode_chat("yn")), 100)
    assert parts_of(ask(chat(logit_bias=bias, **LABELS), template))[:2] == (REASONING, ANSWER)
    assert parts_of(ask(chat(logit_bias=bias, max_tokens=1), template))[:2] == (None, "y")


def test_penalties_and_min_tokens_count_from_the_start_of_the_answer(tokenizers, engines, ask):
    tokenizer = tokenizers["switch"]
    tokens = tokenizer.encode_chat(f"<think>{'y' * 100}</think>\n")
    saved = Checkpoint("fp_1", 1, [ChoiceProgress(0, tokens, [], None, len(tokens))])
    answer = begin(tokenizer, chat(frequency_penalty=2), checkpoint=saved)
    run_on(engines[Engine], answer)
    assert parts_of(answer)[:2] == ("y" * 100, ANSWER)
    reasoning, total = counts_of(ask(chat(min_tokens=50, max_tokens=70)))
    assert reasoning > 0
    assert total - reasoning >= 50


def test_an_effort_finds_reasoning_that_the_models_files_do_not_show(tokenizers):
    answer = written(tokenizers["no sign"], "<think>a</think>b", reasoning_effort="max")
    assert parts_of(answer)[:2] == ("a", "b")


def test_a_checkpoint_with_reasoning_in_its_answer_is_not_continued(tokenizers):
    tokenizer = tokenizers["switch"]
    saved = Checkpoint.read(["fp_1", 1, [[0, tokenizer.encode_chat("<think>Hm"), [], None]]])
    assert begin(tokenizer, chat(), checkpoint=saved).requests[0].generated == []


def test_stops_and_logprobs_are_for_the_answer_alone(ask, tokenizers):
    stops = {"stop": ["abc", "s"], "stop_token_ids": tokenizers["switch"].encode_chat("H")}
    answer = ask(chat(logprobs=True, **stops))
    assert parts_of(answer) == (REASONING, "ye", "stop")
    scored = answer.response()["choices"][0]["logprobs"]["content"]
    assert [each["token"] for each in scored] == ["y", "e"]


@pytest.mark.parametrize("breaks", ["", "\n", "\n\n"])
def test_the_grammar_starts_after_the_models_own_line_breaks(tokenizers, breaks):
    tokenizer = tokenizers["switch"]
    answer = begin(tokenizer, chat(**LABELS))
    for token in tokenizer.encode_chat(f"<think>a</think>{breaks}T"):
        answer.add_output(Output(answer.requests[0].id, token, None, 0))
    (request,) = answer.restarts
    assert tokenizer.decode(request.generated) == f"<think>a</think>{breaks}"
    assert request.answer_start == len(request.generated)


def test_a_faulty_grammar_fails_before_the_reasoning(tokenizers, engines):
    answer = begin(tokenizers["switch"], chat(guided_grammar="start: missing"))
    with pytest.raises(RequestError, match="missing"):
        run_on(engines[Engine], answer)
    assert answer.num_new_tokens == 0


def test_the_answer_finds_its_reasoning_in_the_prefix_cache(tokenizers, engines):
    engine = engines[Engine]
    computed, forward = [], engine.runner.forward
    answer = begin(tokenizers["switch"], chat("A prompt that no other test has sent.", **LABELS))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            engine.runner, "forward", lambda s: computed.extend(s.token_ids) or forward(s)
        )
        run_on(engine, answer)
    total = answer.response()["usage"]["total_tokens"]
    assert len(computed) <= total + engine.scheduler.pool.page_size


@for_each_template
@pytest.mark.parametrize(
    "body", [{}, LABELS, {"max_tokens": 25, **LABELS}, {"max_tokens": 4}], ids=str
)
def test_an_answer_resumes_after_any_step(tokenizers, engines, template, body):
    tokenizer, engine, body = tokenizers[template], engines[Engine], chat(**body)
    run_on(engine, whole := begin(tokenizer, body))
    for steps in (1, 2, 3, 16, 17, 18, 24, 25, 26, 27):
        run_on(engine, first := begin(tokenizer, body), steps)
        stored = json.loads(json.dumps(first.take_checkpoint()))
        second = begin(tokenizer, body, checkpoint=stored and Checkpoint.read(stored))
        run_on(engine, second)
        assert (parts_of(second), counts_of(second)) == (parts_of(whole), counts_of(whole))
        assert first.num_new_tokens + second.num_new_tokens <= whole.num_new_tokens + 1


def streamed_parts(deltas):
    pieces = [delta.content["delta"] for delta in deltas]
    assert ["role" in piece for piece in pieces] == [True] + [False] * (len(pieces) - 1)
    return tuple("".join(p.get(k, "") for p in pieces) for k in ("reasoning_content", "content"))


@pytest.mark.parametrize("body", [{}, LABELS, {"max_tokens": 25, **LABELS}], ids=str)
def test_a_stream_resumes_from_any_delta(tokenizers, engines, body):
    tokenizer, engine, body = tokenizers["switch"], engines[Engine], chat(stream=True, **body)
    deltas = run_on(engine, whole := begin(tokenizer, body))
    assert streamed_parts(deltas) == parts_of(whole)[:2]
    for stored in (1, 2, *range(len(deltas) - 6, len(deltas) + 1)):
        rest = run_on(engine, second := begin(tokenizer, body, streamed=deltas[:stored]))
        assert streamed_parts(deltas[:stored] + rest) == parts_of(second)[:2] == parts_of(whole)[:2]


def written(tokenizer, text, **body):
    """Return the answer that results if the engine writes this text, and check its stream."""
    answer = begin(tokenizer, chat(stream=True, **body))
    deltas = play(answer, tokenizer.encode_chat(text), EOS)
    deltas += play(answer, tokenizer.encode_chat("again"), EOS)
    reasoning, content, _ = parts_of(answer)
    assert streamed_parts(deltas) == (reasoning or "", content or "")
    return answer


@pytest.mark.parametrize(
    ("kind", "text", "reasoning", "content"),
    [
        ("switch", "\n<think>\n a é \n</think>\n\n  b", "a é", "  b"),
        ("switch", "<think>\n\n</think>\n\nb", None, "b"),
        ("switch", "Use <think> and </think>.", None, "Use <think> and </think>."),
        ("switch", "<think>a</think>b</think>c", "a", "b</think>c"),
        ("switch", "<think>It ends here.", "It ends here.", "again"),
        ("open", "a</think>b", "a", "b"),
        ("special", "[THINK]a[/THINK]b", "a", "b"),
        ("spelt out", "<think>\na </thin b</think>\n\nc", "a </thin b", "c"),
        ("spelt out, open", "<think>abcdefgh</think>i", "abcdefgh", "i"),
        ("spelt out", "<thing>", None, "<thing>"),
        # The token ">A" reaches into the answer, so the engine writes the answer's start again.
        ("spelt out", "<think>a</think>AAnswer", "a", "Answer"),
    ],
)
def test_reasoning_is_split_from_the_answer(tokenizers, kind, text, reasoning, content):
    assert parts_of(written(tokenizers[kind], text))[:2] == (reasoning, content)


@given(st.lists(st.sampled_from(["<think>", "</think>", "</th", "\n", " ", "é", "A"]), min_size=1))
def test_the_stream_always_matches_the_whole_answer(tokenizers, parts):
    for kind in ("switch", "open", "spelt out", "spelt out, open"):
        written(tokenizers[kind], "".join(parts))


@pytest.mark.parametrize(
    "draft", ["I could use <tool_call>.", '<tool_call>{"name": "f"}</tool_call>']
)
def test_calls_are_read_from_the_answer_alone(tokenizers, draft):
    tools = [{"type": "function", "function": {"name": name}} for name in "fg"]
    text = f'<think>{draft}</think>\n<tool_call>{{"name": "g"}}</tool_call>'
    message = written(tokenizers["switch"], text, tools=tools).response()["choices"][0]["message"]
    assert message["reasoning_content"] == draft
    assert [call["function"]["name"] for call in message["tool_calls"]] == ["g"]


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_reasoning_in_the_history_goes_to_the_template(tokenizers, field):
    body = chat()
    body["messages"] += [{"role": "assistant", field: "Hm.", "content": "Hi"}, *body["messages"]]
    assert "assistant: Hm.Hi" in prompt_of(tokenizers["switch"], body)


@pytest.mark.parametrize(
    ("begun", "expected"), [("<think>H", (REASONING[1:], ANSWER)), ("y", (None, "es"))]
)
def test_a_prefilled_message_continues_its_reasoning_or_its_answer(ask, begun, expected):
    body = chat(continue_final_message=True)
    body["messages"].append({"role": "assistant", "content": begun})
    assert parts_of(ask(body))[:2] == expected


def test_a_cached_answer_is_not_reused_under_another_default_effort(tokenizers):
    models = (begin(tokenizers["open"], chat(), reasoning_effort=e)._model for e in (None, "none"))
    assert len({model.cache_tag for model in models}) == 2
