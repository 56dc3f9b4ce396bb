"""gpt-oss's messages become reasoning, content and calls, and their headers become nothing."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_worker.engine.errors import RequestError
from gpu_worker.engine.request import Output
from gpu_worker.text.tokenizer import Tokenizer
from tests.support import tiny_model
from tests.support.answers import begin, prompt_of
from tests.support.api_client import chat
from tests.support.real_templates import real_template
from tests.support.scripted_model import (
    answered,
    counts_of,
    follow,
    parts_of,
    require_resumes_anywhere,
)
from tests.support.tool_requests import CALLED, NAMED, OR_JSON, REQUIRED, STRICT, TOOLS

SPECIAL = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|return|>", "<|call|>"]
TEMPLATE = (
    "Reasoning: {{ reasoning_effort or 'medium' }}\n{{ tools | tojson if tools }}"
    "{% for m in messages %}{{ m.thinking }}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>"
    "{% for c in m.tool_calls %}to=functions.{{ c.function.name }}<|channel|>"
    "{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}"
)
NEXT = "<|end|><|start|>assistant"
ANALYSIS, COMMENTARY, FINAL = (
    f"<|channel|>{channel}<|message|>" for channel in ("analysis", "commentary", "final")
)
THOUGHT, YES = f"{ANALYSIS}Hm é.{NEXT}", f"{FINAL}yes<|return|>"
HEADER = "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
OSLO = '{"city": "Oslo"}<|call|>'
PREAMBLE = f"{COMMENTARY}I will look.{NEXT}"
AUTO, OFF = {"tools": TOOLS}, {"reasoning_effort": "none"}


def save(folder, template):
    tiny_model.save_tokenizer(folder, template, (), SPECIAL)
    ends = Tokenizer(folder, 5000).added_tokens(["<|return|>", "<|call|>"])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": sorted(ends)}))
    return Tokenizer(folder, 5000)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return save(tmp_path_factory.mktemp("harmony"), TEMPLATE)


@pytest.mark.parametrize("body", [{}, AUTO, STRICT, {"frequency_penalty": 1}], ids=str)
@pytest.mark.parametrize(
    ("script", "reasoning", "content"),
    [
        (THOUGHT + YES, "Hm é.", "yes"),
        (YES, None, "yes"),
        (THOUGHT + THOUGHT + YES, "Hm é.\n\nHm é.", "yes"),
        (f"{THOUGHT}{FINAL}yes{NEXT}{THOUGHT}", "Hm é.", "yes"),
        (f"{THOUGHT}{FINAL}yes{ANALYSIS}", "Hm é.", "yes"),
        ([f"{ANALYSIS}Hm é.<|return|>", THOUGHT + YES], "Hm é.", "yes"),
        ([f"{ANALYSIS}Hm é.{FINAL}", THOUGHT + YES], "Hm é.", "yes"),
        ([f"{THOUGHT}{COMMENTARY}yes<|return|>", THOUGHT + YES], "Hm é.", "yes"),
        ([f"{THOUGHT}<|channel|>final <|constrain|>x<|message|>", THOUGHT + YES], "Hm é.", "yes"),
        ([f"{THOUGHT} to=python{ANALYSIS}", THOUGHT + YES], "Hm é.", "yes"),
        ([THOUGHT + HEADER.replace("weather", "weathers"), THOUGHT + YES], "Hm é.", "yes"),
        (["<|channel|>What?<|end|>", THOUGHT + YES], "Hm é.", "yes"),
        (["no header " * 30, THOUGHT + YES], "Hm é.", "yes"),
    ],
)
def test_only_the_final_text_is_content(tokenizer, body, script, reasoning, content):
    answer = answered(tokenizer, chat(**body), script)
    assert parts_of(answer) == (reasoning, content, [], "stop")


@pytest.mark.parametrize("body", [AUTO, STRICT, AUTO | OR_JSON], ids=["auto", "strict", "json"])
@pytest.mark.parametrize(
    "header",
    [
        HEADER,
        HEADER.replace(" <|constrain|>", "<|constrain|>"),
        " to=functions.weather<|channel|>commentary json<|message|>",
        "<|channel|>analysis to=functions.weather code<|message|>",
        "<|channel|>commentary to=functions.weather<|channel|>commentary<|message|>",
    ],
)
def test_a_call_is_read_under_any_header(tokenizer, body, header):
    answer = answered(tokenizer, chat(**body), THOUGHT + header + OSLO)
    assert parts_of(answer) == ("Hm é.", None, [CALLED], "tool_calls")


@pytest.mark.parametrize(
    ("body", "ending", "expected"),
    [
        (AUTO, HEADER + OSLO, ("Hm é.", "I will look.", [CALLED])),
        (STRICT, THOUGHT + HEADER + OSLO, ("Hm é.\n\nHm é.", "I will look.", [CALLED])),
        (AUTO, YES, ("Hm é.", "I will look.\n\nyes", [])),
        (AUTO | OR_JSON, FINAL + "{}<|return|>", ("Hm é.\n\nI will look.", "{}", [])),
    ],
)
def test_a_preamble_is_content_unless_the_content_has_a_format(tokenizer, body, ending, expected):
    assert parts_of(answered(tokenizer, chat(**body), THOUGHT + PREAMBLE + ending))[:3] == expected


@pytest.mark.parametrize(
    ("body", "start", "allowed", "forbidden"),
    [
        ({"choice": ["no", "yes"]}, THOUGHT + FINAL, "yes<|return|>", "maybe"),
        (AUTO | OR_JSON, THOUGHT + FINAL, "{}<|return|>", HEADER),
        (STRICT, THOUGHT + HEADER, OSLO, OSLO.replace("Oslo", "Rome")),
        (AUTO | REQUIRED, THOUGHT, HEADER + OSLO, YES),
        (AUTO | REQUIRED | OFF, "", HEADER + OSLO, THOUGHT),
        (AUTO | {"tool_choice": NAMED}, THOUGHT, HEADER + OSLO, HEADER.replace("weather", "say")),
    ],
)
def test_the_grammar_holds_the_answer_alone(tokenizer, body, start, allowed, forbidden):
    _, content, calls, _ = parts_of(answered(tokenizer, chat(**body), start + allowed))
    if OSLO in allowed:
        assert calls == [CALLED]
    else:
        assert f"{content}<|return|>" == allowed
    with pytest.raises(AssertionError, match="The grammar forbids it"):
        answered(tokenizer, chat(**body), start + forbidden)


def test_a_strict_call_that_a_stop_string_cuts_is_not_a_call(tokenizer):
    answer = answered(tokenizer, chat(**STRICT, stop="Oslo"), THOUGHT + HEADER + OSLO)
    assert parts_of(answer)[1:3] == ('to=functions.weather {"city": "', [])
    with pytest.raises(RequestError, match="schema_mismatch"):
        answered(tokenizer, chat(**AUTO, **REQUIRED, stop="Oslo"), THOUGHT + HEADER + OSLO)


@pytest.mark.parametrize("arguments", ["", '{"city": Oslo}', '{"city": NaN}'])
def test_a_malformed_call_is_content_that_names_its_function(tokenizer, arguments):
    answer = answered(tokenizer, chat(**AUTO), f"{THOUGHT}{HEADER}{arguments}<|call|>")
    assert parts_of(answer)[1:] == (f"to=functions.weather {arguments}", [], "stop")


def test_a_header_that_is_only_spelt_out_calls_nothing(tokenizer):
    answer, quoted = begin(tokenizer, chat(**AUTO)), HEADER + "{}"
    spelt = [token for character in quoted for token in tokenizer.encode_chat(character)]
    for token in [*tokenizer.encode_chat(FINAL), *spelt, *tokenizer.encode_chat("<|end|>")]:
        answer.add_output(Output(answer.requests[0].id, token, None, 0))
    assert parts_of(answer) == (None, quoted, [], "stop")


def test_the_analysis_is_counted_as_reasoning_with_its_header(tokenizer):
    script = THOUGHT + PREAMBLE + HEADER + OSLO
    sizes = (len(tokenizer.encode_chat(text)) for text in (f"{ANALYSIS}Hm é.<|end|>", script))
    assert counts_of(answered(tokenizer, chat(**AUTO), script)) == tuple(sizes)


@pytest.mark.parametrize(("body", "ending"), [({}, YES), (AUTO, YES), (AUTO, HEADER + OSLO)])
def test_a_budget_closes_the_analysis(tokenizer, body, ending):
    script = [ANALYSIS + "a" * 99, ANALYSIS + "a" * 12 + NEXT + ending]
    reasoning, content, calls, _ = parts_of(
        answered(tokenizer, chat(reasoning={"max_tokens": 40}, **body), script)
    )
    assert (reasoning, content or calls) == ("a" * 12, "yes" if ending == YES else [CALLED])


def test_a_spent_budget_allows_no_second_analysis(tokenizer):
    script = [THOUGHT + THOUGHT, THOUGHT + YES]
    answer = answered(tokenizer, chat(reasoning={"max_tokens": 40}, **AUTO), script)
    assert parts_of(answer)[:2] == ("Hm é.", "yes")


@pytest.mark.parametrize(
    ("body", "default", "effort"),
    [
        ({}, None, "medium"),
        ({}, "high", "high"),
        ({"reasoning_effort": "minimal"}, "high", "low"),
        ({"reasoning_effort": "max"}, None, "high"),
        ({"reasoning": {"enabled": True}}, "none", "medium"),
        ({"reasoning": {"max_tokens": 99}}, "none", "medium"),
        ({"chat_template_kwargs": {"reasoning_effort": "high"}}, "none", "high"),
    ],
)
def test_the_template_gets_the_effort(tokenizer, body, default, effort):
    prompt = prompt_of(tokenizer, chat(**body), reasoning_effort=default)
    assert prompt.startswith(f"Reasoning: {effort}\n")
    assert prompt.endswith("<|start|>assistant")
    assert ANALYSIS not in prompt


@pytest.mark.parametrize("off", [OFF, {"max_tokens": 4}], ids=str)
def test_an_empty_analysis_turns_reasoning_off(tokenizer, off):
    assert prompt_of(tokenizer, chat(**off)).endswith(ANALYSIS + NEXT + FINAL)
    answer = answered(tokenizer, chat(**off), "yes<|return|>")
    assert (parts_of(answer), counts_of(answer)) == ((None, "yes", [], "stop"), (0, 4))


def test_a_model_may_call_with_reasoning_off(tokenizer):
    assert prompt_of(tokenizer, chat(**AUTO, **OFF)).endswith(ANALYSIS + NEXT)
    answer = answered(tokenizer, chat(**AUTO, **OFF), PREAMBLE + HEADER + OSLO)
    assert parts_of(answer) == (None, "I will look.", [CALLED], "tool_calls")
    assert counts_of(answer)[0] == 0


@pytest.mark.parametrize("body", [AUTO, AUTO | REQUIRED], ids=["auto", "required"])
def test_a_call_that_is_cut_anywhere_ends_with_length_and_shows_no_tag(tokenizer, body):
    script = HEADER + OSLO
    for limit in range(1, len(tokenizer.encode_chat(script)) - 1):
        answer = answered(tokenizer, chat(max_tokens=limit, **body, **OFF), script)
        _, content, calls, reason = parts_of(answer)
        assert (calls, reason, counts_of(answer)[1]) == ([], "length", limit)
        assert f"to=functions.weather {OSLO}".startswith(content)


def test_stops_and_logprobs_are_for_the_final_text_alone(tokenizer):
    answer = answered(tokenizer, chat(logprobs=True, stop=["Hm", "s"], **AUTO), THOUGHT + YES)
    scored = answer.response()["choices"][0]["logprobs"]["content"]
    assert (parts_of(answer)[:2], [each["token"] for each in scored]) == (("Hm é.", "ye"), [*"ye"])


def test_a_prefilled_message_is_continued(tokenizer):
    body = chat(continue_final_message=True)
    body["messages"].append({"role": "assistant", "content": "y"})
    assert parts_of(answered(tokenizer, body, f"es{NEXT}"))[:2] == (None, "es")


@pytest.mark.parametrize(
    ("body", "script"),
    [
        ({}, f"{THOUGHT}{THOUGHT}{FINAL}yes<|end|>"),
        ({"choice": ["yes"]}, [f"{THOUGHT}{COMMENTARY}", THOUGHT + YES]),
        (STRICT, THOUGHT + PREAMBLE + HEADER + OSLO),
        (AUTO | OFF, PREAMBLE + YES),
        (AUTO | REQUIRED, THOUGHT + HEADER + OSLO),
        ({"reasoning": {"max_tokens": 34}}, [f"{ANALYSIS}Hm é. More", THOUGHT + YES]),
    ],
)
def test_an_answer_resumes_anywhere(tokenizer, body, script):
    require_resumes_anywhere(tokenizer, chat(**body), script)


@given(
    body=st.sampled_from([{}, AUTO, AUTO | OFF]),
    limit=st.integers(1, 150),
    pieces=st.lists(
        st.sampled_from([*SPECIAL, NEXT, "<|end|>", ANALYSIS, COMMENTARY, FINAL, HEADER, "1", "{}"])
    ),
)
def test_whatever_the_model_writes_stays_within_max_tokens(tokenizer, body, limit, pieces):
    answer = begin(tokenizer, chat(max_tokens=limit, **body))
    tokens = iter(tokenizer.encode_chat("".join(pieces) + "1" * 1000))
    while answer.unfinished:
        request, answer.restarts = (answer.restarts or answer.requests)[-1], []
        for left in reversed(range(request.max_tokens - len(request.generated))):
            token = next(tokens)
            reason = "stop" if token in request.end_tokens else None if left else "length"
            answer.add_output(Output(request.id, token, reason, 0))
            if request.id not in answer.unfinished:
                break
    reasoning, content, *_ = parts_of(answer)
    assert "<|" not in f"{reasoning}{content}"
    assert counts_of(answer)[0] <= counts_of(answer)[1] <= limit


def test_a_response_has_an_item_for_each_part(tokenizer):
    tools = [{"type": "function", "name": "weather"}]
    answer = begin(tokenizer, {"input": "Hi", "tools": tools})
    follow(tokenizer, answer, THOUGHT + PREAMBLE + HEADER + OSLO)
    reasoning, message, call = answer.response()["output"]
    texts = [item["content"][0]["text"] for item in (reasoning, message)]
    assert (texts, call["name"]) == (["Hm é.", "I will look."], "weather")


def test_reasoning_is_complete_though_the_answer_after_it_is_cut_off(tokenizer):
    answer = begin(tokenizer, {"input": "Hi", "max_output_tokens": 100})
    follow(tokenizer, answer, THOUGHT + FINAL + "yes " * 40)
    assert [item["status"] for item in answer.response()["output"]] == ["completed", "incomplete"]


def after_call(**fields):
    call = {"id": "c", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    return [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [call], **fields},
        {"role": "tool", "tool_call_id": "c", "content": "Snow"},
    ]


def test_earlier_reasoning_goes_to_the_template_as_thinking(tokenizer):
    assert "Hm." in prompt_of(tokenizer, {"messages": after_call(), **AUTO})


@pytest.mark.long
def test_the_real_template_shows_a_tool_loop_and_its_call_is_read_back(tmp_path):
    tokenizer = save(tmp_path, real_template("gptoss"))
    prompt = prompt_of(tokenizer, {"messages": after_call(), "reasoning_effort": "max", **AUTO})
    assert "Reasoning: high" in prompt
    turn = prompt.partition(f"Hi{NEXT}")[2].partition("<|start|>functions")[0]
    answer = answered(tokenizer, chat(**AUTO), turn)
    assert parts_of(answer) == ("Hm.", None, [CALLED], "tool_calls")
    messages = after_call(content="I will look.")
    prompt = prompt_of(tokenizer, {"messages": messages, **AUTO})
    assert f"{ANALYSIS}Hm.\n\nI will look.{NEXT} to=functions.weather" in prompt
    later = [*messages, {"role": "assistant", "content": "Cold."}, *messages]
    prompt = prompt_of(tokenizer, {"messages": later, **AUTO})
    assert (prompt.count("I will look."), prompt.count("Hm.")) == (2, 1)
    body = chat(continue_final_message=True)
    body["messages"].append({"role": "assistant", "content": "y"})
    assert prompt_of(tokenizer, body).endswith(f"{FINAL}y")
