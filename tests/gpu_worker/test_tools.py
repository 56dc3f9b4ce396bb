"""Tests of how tools are written into a prompt and tool calls are parsed, in each format."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher

from gpu_worker.engine.errors import RequestError
from gpu_worker.text.tokenizer import Tokenizer
from tests.support import tiny_model
from tests.support.answers import begin, play, prompt_of
from tests.support.api_client import chat
from tests.support.tool_requests import CALLED, NAMED, OR_JSON, PLACE, REQUIRED, STRICT, TOOLS

OSLO = '{"name": "weather", "arguments": {"city": "Oslo"}}'
ROME = OSLO.replace("Oslo", "Rome")
NOW = r'{"name": "say \"now\"", "arguments": {}}'
MISTRAL_OSLO = '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}'
XML_OSLO = "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>"


def tagged(*calls):
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    def saved(*arguments):
        tiny_model.save_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"), *arguments)
        return Tokenizer(folder, max_context=5000)

    return {
        "hermes": saved(tiny_model.HERMES_TEMPLATE, ["<tool_call>", "</tool_call>"]),
        "hermes, spelt out": saved(tiny_model.HERMES_TEMPLATE),
        "llama": saved(tiny_model.LLAMA_3_TEMPLATE),
        "mistral": saved(tiny_model.MISTRAL_TEMPLATE, [], ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"]),
        "nemo": saved(tiny_model.MISTRAL_TEMPLATE.replace("[ARGS]", ""), [], ["[TOOL_CALLS]"]),
        "unknown": saved(tiny_model.HERMES_TEMPLATE.replace("tool_call>", "invoke>")),
        "none": saved(),
    }


def parse_answer(tokenizer, text, **body):
    """Return the content, tool calls and finish reason that result if the engine generates `text`.

    Also assert that the streamed deltas add up to the same content and calls.
    """
    answer = begin(tokenizer, chat(**{"tools": TOOLS, "stream": True} | body))
    deltas = play(answer, tokenizer.encode_chat(text), tiny_model.EOS)
    (choice,), pieces = answer.response()["choices"], [d.content["delta"] for d in deltas]
    content, calls = choice["message"]["content"], choice["message"].get("tool_calls", [])
    assert "".join(piece.get("content", "") for piece in pieces) == (content or "")
    assert pieces[-1].get("tool_calls", []) == [{"index": n, **c} for n, c in enumerate(calls)]
    assert len({call["id"] for call in calls}) == len(calls)
    called = [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in calls]
    return content, called, choice["finish_reason"]


@pytest.mark.parametrize(
    ("kind", "text", "content", "calls"),
    [
        ("hermes", tagged(OSLO), None, [CALLED]),
        (
            "hermes",
            f"I will look.\n{tagged(OSLO, NOW)}",
            "I will look.\n",
            [CALLED, ('say "now"', {})],
        ),
        ("hermes", f"<tool_call>{OSLO}", None, [CALLED]),
        ("hermes, spelt out", f"a <tool b{tagged(OSLO)} Done.", "a <tool b Done.", [CALLED]),
        (
            "hermes",
            tagged(OSLO.replace("Oslo", "</tool_call>")),
            None,
            [("weather", {"city": "</tool_call>"})],
        ),
        ("llama", OSLO.replace("arguments", "parameters"), None, [CALLED]),
        ("llama", f" {OSLO}; {OSLO}", None, [CALLED, CALLED]),
        ("hermes", f"{tagged(OSLO)} And: {tagged(OSLO)}", " And: ", [CALLED, CALLED]),
        ("hermes", tagged("{", OSLO), tagged("{") + "\n", [CALLED]),
        ("hermes", f"Well.{tagged(XML_OSLO, XML_OSLO)}", "Well.", [CALLED, CALLED]),
        ("nemo", f'[TOOL_CALLS] [{OSLO[:-1]}, "id": "a"}}, {OSLO}]', None, [CALLED, CALLED]),
        ("mistral", f"Well.{MISTRAL_OSLO}{MISTRAL_OSLO}", "Well.", [CALLED, CALLED]),
        ("mistral", MISTRAL_OSLO.replace("[ARGS]", "[CALL_ID]a1[ARGS]"), None, [CALLED]),
        ("none", OSLO, None, [CALLED]),
        ("none", f"```json\n{OSLO}\n```", None, [CALLED]),
    ],
)
def test_tool_calls_are_parsed_from_the_answer(tokenizers, kind, text, content, calls):
    assert parse_answer(tokenizers[kind], text) == (content, calls, "tool_calls")


@pytest.mark.parametrize("kind", ["hermes", "llama"])
@pytest.mark.parametrize(
    "call",
    [
        OSLO[:-3],
        OSLO.replace("weather", "other"),
        OSLO.replace("Oslo", r"\ud83d"),
        OSLO.replace("arguments", "args"),
        XML_OSLO[:-3],
        "[1]",
        '{"name": []}',
        "[" * 2000,
    ],
    ids=[
        "cut off",
        "unknown",
        "half a character",
        "other key",
        "open tag",
        "no object",
        "no name",
        "too deep",
    ],
)
def test_a_malformed_or_unknown_call_stays_in_the_content(tokenizers, kind, call):
    text = tagged(call) if kind == "hermes" else call
    assert parse_answer(tokenizers[kind], text) == (text, [], "stop")


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, '"true"', '"true"'),
        ({"type": "string"}, "  a\n</parameter> b\n", "  a\n</parameter> b\n"),
        ({"type": "integer"}, "7", 7),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '["a"]', ["a"]),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"type": ["string", "null"]}, "null", None),
        ({"$ref": "#/$defs/Code"}, "7", "7"),
        ({}, "1.5", 1.5),
    ],
)
def test_an_xml_parameter_gets_the_type_in_its_schema(tokenizers, schema, text, value):
    parameters = {"properties": {"city": schema}, "$defs": {"Code": {"enum": ["7"]}}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
    answer = tagged(XML_OSLO.replace("Oslo", text))
    assert parse_answer(tokenizers["hermes"], answer, tools=tools)[1] == [
        ("weather", {"city": value})
    ]


@given(
    st.lists(
        st.sampled_from(
            ["<tool_call>", "</tool_call>", "<to", OSLO, "{", " ", "`", "```", "é", "END", "EN"]
        ),
        min_size=1,
        max_size=6,
    )
)
def test_the_stream_always_matches_the_whole_response(tokenizers, parts):
    for kind in ("hermes, spelt out", "llama"):
        parse_answer(tokenizers[kind], "".join(parts), stop=["END", " <to"])


def test_parallel_calls_can_be_turned_off(tokenizers):
    assert parse_answer(tokenizers["hermes"], tagged(OSLO, NOW), parallel_tool_calls=False)[1] == [
        CALLED
    ]


def only_weather(mode):
    allowed = {"mode": mode, "tools": [NAMED]}
    return {"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}


@pytest.mark.parametrize(
    ("kind", "body", "allowed", "forbidden"),
    [
        ("hermes", REQUIRED, tagged(NOW, OSLO), "Hello"),
        ("hermes, spelt out", REQUIRED, tagged(OSLO), tagged(ROME)),
        ("hermes", {"tool_choice": NAMED}, tagged(OSLO), tagged(NOW)),
        ("hermes", {"tool_choice": NAMED}, tagged(OSLO), tagged(OSLO, OSLO)),
        ("hermes", OR_JSON, tagged(OSLO), "Hello"),
        ("hermes", OR_JSON, '{"a": 1}', "[1]"),
        ("llama", REQUIRED, OSLO.replace("arguments", "parameters"), OSLO),
        ("none", REQUIRED, NOW, "{}"),
        ("none", REQUIRED, NOW, NOW.replace("{}", '{"type": "object"}')),
        ("unknown", REQUIRED, OSLO, tagged(OSLO)),
        ("nemo", REQUIRED, f"[TOOL_CALLS][{OSLO}, {NOW}]", f"[TOOL_CALLS][{ROME}]"),
        ("mistral", REQUIRED, 2 * MISTRAL_OSLO, MISTRAL_OSLO.replace("Oslo", "Rome")),
        ("hermes", only_weather("required"), tagged(OSLO, OSLO), tagged(NOW)),
        ("hermes", STRICT, f"Well.\n{tagged(OSLO, NOW)}\nAnd {tagged(OSLO)}", tagged(ROME)),
        ("hermes", STRICT, "Hello", f"Well.{tagged(ROME)}"),
        ("none", STRICT, OSLO, ROME),
        ("none", STRICT, '{"name": "Ada"}', ROME),
        ("none", {"tools": [], "choice": ["a", 'a"/\\\x7f\0🙂\n']}, 'a"/\\\x7f\0🙂\n', "b"),
        ("none", {"tools": [], "choice": ["a", "ab"]}, "a", "abb"),
        ("none", {"tools": [], "regex": r"\d/\n|x/ | /y"}, "1/\n", "x"),
        ("none", {"tools": [], "guided_choice": ["a"]}, "a", "b"),
        ("none", {"tools": [], "guided_regex": "a+"}, "aa", "b"),
        ("none", {"tools": [], "guided_json": json.dumps(PLACE)}, '{"city": "Oslo"}', "{}"),
        ("none", {"tools": [], "guided_grammar": 'root ::= "a" [0-9]+'}, "a12", "a"),
        ("none", {"tools": [], "structured_outputs": {"grammar": 'start: "a"+'}}, "aa", "b"),
        ("none", {"tools": [], "structured_outputs": {"choice": ["a"]}}, "a", "b"),
        ("none", {"tools": [], "structured_outputs": {"json": PLACE}}, '{"city": "Oslo"}', "{}"),
        ("none", {"tools": [], "structured_outputs": {"json_object": True}}, "{}", "[]"),
        ("none", {"tools": [], **OR_JSON}, '{"a": [1, 2]}', '{"a":  [1, 2]}'),
    ],
)
def test_the_grammar_allows_what_was_asked_for(tokenizers, kind, body, allowed, forbidden):
    tokenizer = tokenizers[kind]
    (request,) = begin(tokenizer, chat(**{"tools": TOOLS} | body)).requests

    def accepts(text):
        matcher = LLMatcher(tokenizer._byte_vocabulary, request.grammar, log_level=0)
        assert not matcher.get_error()
        return matcher.consume_tokens(tokenizer.encode_chat(text)) and matcher.is_accepting()

    assert accepts(allowed)
    assert not accepts(forbidden)


@pytest.mark.parametrize("kind", ["hermes", "none"])
def test_tools_calls_and_their_results_reach_the_prompt(tokenizers, kind):
    call = {"id": "c", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
    body = chat(tools=TOOLS, tool_choice="required")
    body["messages"] += [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "Snow"},
    ]
    assert all(
        part in prompt_of(tokenizers[kind], body) for part in ("The time.", OSLO, "tool: Snow")
    )


def test_a_function_that_is_not_allowed_is_neither_offered_nor_called(tokenizers):
    tokenizer, body = tokenizers["hermes"], only_weather("auto")
    assert "The time." not in prompt_of(tokenizer, chat(tools=TOOLS, **body))
    assert parse_answer(tokenizer, tagged(NOW), **body) == (tagged(NOW), [], "stop")


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ({"tools": TOOLS, **REQUIRED, "stop": "Oslo"}, tagged(OSLO)),
        ({"guided_json": PLACE, "stop": "Oslo"}, '{"city": "Oslo"}'),
        ({"choice": ["Oslo"], "stop": "lo"}, "Oslo"),
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "[1, 1]"),
    ],
)
def test_an_answer_that_stops_without_its_format_fails(tokenizers, body, text):
    answer = begin(tokenizer := tokenizers["hermes"], chat(**body))
    with pytest.raises(RequestError, match="schema_mismatch"):
        play(answer, tokenizer.encode_chat(text), tiny_model.EOS)


def test_an_unknown_format_refuses_auto_and_any_ignores_none(tokenizers):
    with pytest.raises(RequestError, match="Set tool_choice to required"):
        begin(tokenizers["unknown"], chat(tools=TOOLS))
    for tokenizer in tokenizers.values():
        assert prompt_of(tokenizer, chat(tools=TOOLS, tool_choice="none")) == prompt_of(
            tokenizer, chat()
        )


def test_a_template_gets_variables_and_is_never_replaced(tokenizers):
    prompt = prompt_of(tokenizers["hermes"], chat(chat_template_kwargs={"mood": ", sad"}))
    assert prompt.endswith("assistant, sad: ")
    for name in ("chat_template", "tokenize", "messages", "conversations"):
        with pytest.raises(RequestError, match=f"cannot set {name}"):
            begin(tokenizers["hermes"], chat(chat_template_kwargs={name: "{{ 7 * 7 }}"}))
