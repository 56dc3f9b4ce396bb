"""The model sees every turn, whatever its chat template drops or refuses."""

import json
import re
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from gpu_worker.engine.errors import RequestError
from gpu_worker.text import tool_calls
from gpu_worker.text.chat_template import ChatTemplate
from gpu_worker.text.tokenizer import Tokenizer
from jobs.model.bodies.chat import ChatBody
from jobs.model.errors import Refusal
from tests.support.answers import prompt_of
from tests.support.real_templates import real_template, real_template_files
from tests.support.scripted_model import answered, parts_of
from tests.support.thinking_model import TAGS
from tests.support.tiny_model import save_tokenizer

CALLS = "{% for c in m.tool_calls %}(CALL){% endfor %}"
WHOLE_CALL = "{{ c.id }} {{ c.function.name }} {{ c.function.arguments | tojson }}"
TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"


def template(only_if="true", refuses_if="false", text="{{ m.content }}", call=WHOLE_CALL):
    """Return a template that writes or refuses each message `m` under these conditions."""
    return (
        f"{TOOLS}{{% for m in messages %}}"
        f"{{% if {refuses_if} %}}{{{{ raise_exception('not that') }}}}{{% endif %}}"
        f"{{% if {only_if} %}}[{{{{ m.role }}}}]{text}{CALLS.replace('CALL', call)}{{% endif %}}"
        "{% endfor %}"
    )


# Each of these has a habit of some real family's template.
TEMPLATES = {
    "keeps all": template(),
    "drops results": template(only_if="m.role != 'tool'"),
    "drops calls": template(call=""),
    "drops text beside calls": template(text="{{ '' if m.tool_calls else m.content }}"),
    "keeps one system": template(only_if="m.role != 'system' or loop.first"),
    "keeps system if user is last": template("m.role != 'system' or messages[-1].role == 'user'"),
    "alternates": template(refuses_if="m.role != ['user', 'assistant'][loop.index0 % 2]"),
    "wants short ids": template(refuses_if="m.role == 'tool' and m.tool_call_id | length != 9"),
    "takes one call": template(refuses_if="m.tool_calls | length > 1"),
    "joins strings": template(call="{{ c.function.name + c.function.arguments }}"),
    "wants parts": template(text="{% for part in m.content %}{{ part.text }}{% endfor %}"),
    "has no tools": template(call="").removeprefix(TOOLS),
}


def say(role, text, **fields):
    return {"role": role, "content": text, **fields}


def call(number):
    function = {"name": f"f{number}", "arguments": json.dumps({"city": f"MARK_call{number}"})}
    return {"id": f"call_{number:028}", "type": "function", "function": function}


def result(number):
    return say("tool", f"MARK_result{number}", tool_call_id=call(number)["id"])


PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "A."}}}
FUNCTIONS = [
    {
        "type": "function",
        "function": {"name": f"f{n}", "description": f"MARK_tool{n}", "parameters": PARAMETERS},
    }
    for n in (1, 2)
]
WITH_RESULTS = [
    say("system", "MARK_system"),
    say("developer", "MARK_developer"),
    say("user", "MARK_user1", name="MARK_name"),
    say("user", "MARK_user2"),
    say("assistant", "MARK_text", tool_calls=[call(1), call(2)]),
    result(2),
    result(1),
]
WITH_ANSWER = [*WITH_RESULTS, say("assistant", "MARK_answer"), say("user", "MARK_user3")]


@pytest.fixture(scope="module")
def load(tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)

    def load(source):
        tokenizer.chat_template = source
        return ChatTemplate(tokenizer)

    return load


def render(loaded, messages, created_at=0, **body):
    return loaded.render(ChatBody.read({"messages": messages, **body}).conversation, created_at)


def assert_nothing_is_lost(loaded, messages, **body):
    prompt = render(loaded, messages, **body)
    sent = re.findall(r"MARK_\w+", json.dumps([messages, body]))
    assert set(sent) <= set(re.findall(r"MARK_[a-z]+\d*", prompt)), prompt
    return prompt


@pytest.mark.parametrize("kind", TEMPLATES)
def test_every_piece_of_a_conversation_is_in_the_prompt(load, kind):
    loaded = load(TEMPLATES[kind])
    for messages in (WITH_RESULTS, WITH_ANSWER):
        for body in ({}, {"tools": FUNCTIONS}):
            prompt = assert_nothing_is_lost(loaded, messages, **body)
            assert prompt.index("MARK_result1") < prompt.index("MARK_result2")


@pytest.mark.long
def test_every_piece_is_in_the_prompt_with_each_real_template(load):
    files = real_template_files()
    assert len(files) > 50
    for file in files:
        loaded = load(file.read_text())
        for messages in (WITH_RESULTS, WITH_ANSWER):
            for body in ({}, {"tools": FUNCTIONS}):
                assert_nothing_is_lost(loaded, messages, **body)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "call_format"),
    [
        ("qwen3", tool_calls.HERMES),
        ("qwen3_coder", tool_calls.HERMES),
        ("llama3_1", tool_calls.LLAMA_3),
        ("mistral_medium_3_5", tool_calls.MISTRAL),
        ("gemma4_v2", tool_calls.GEMMA_4),
        ("gemma4_v10", tool_calls.GEMMA_4),
        ("gemma3", tool_calls.PLAIN),
        ("phi3", tool_calls.PLAIN),
        ("glm4moe", None),
    ],
)
def test_a_call_that_a_real_template_writes_is_read_back(load, name, call_format):
    loaded = load(real_template(name))
    assert loaded.call_format == call_format
    if call_format:
        messages = [say("user", "Hi"), say("assistant", None, tool_calls=[call(1)])]
        prompt = render(loaded, messages, add_generation_prompt=False)
        answer = prompt[prompt.rindex(call_format.opening or '{"name"') :]
        _, calls = tool_calls.ToolCallParser(call_format, {"f1": PARAMETERS}).split(answer)
        assert calls == [("f1", '{"city": "MARK_call1"}')]


@given(
    kind=st.sampled_from(list(TEMPLATES)),
    shape=st.lists(
        st.sampled_from(["system", "user", "assistant", "tool", "calls"]), min_size=1, max_size=6
    ),
)
def test_no_order_of_roles_loses_anything(load, kind, shape):
    def message(n, role):
        if role == "calls":
            return say("assistant", f"MARK_text{n}", tool_calls=[call(2 * n), call(2 * n + 1)])
        if role == "tool":
            return result(2 * n - 1)
        return say(role, f"MARK_text{n}")

    messages = [message(n, role) for n, role in enumerate(shape, 1)]
    assert_nothing_is_lost(load(TEMPLATES[kind]), messages)


def test_only_what_a_template_needs_is_changed(load):
    messages = [say("system", "a"), say("system", "b"), say("user", "c"), say("system", "d")]
    assert render(load(TEMPLATES["keeps all"]), messages) == "[system]a[system]b[user]c[system]d"
    assert render(load(TEMPLATES["keeps one system"]), messages) == "[system]a\n\nb[user]c[user]d"
    turn = [
        say("user", "?"),
        say("assistant", None, tool_calls=[call(1), call(2)]),
        *WITH_RESULTS[-2:],
    ]
    roles = re.findall(r"\[(\w+)\]", render(load(TEMPLATES["takes one call"]), turn))
    assert roles == ["user", "assistant", "tool", "assistant", "tool"]
    assert re.search(r"\(\w{9} f1", render(load(TEMPLATES["wants short ids"]), turn))


def test_tools_are_shown_even_if_a_keyword_makes_the_template_drop_them(load):
    source = template().replace("{% if tools %}", "{% if messages[0].content != '/bare' %}")
    assert_nothing_is_lost(load(source), [say("user", "/bare")], tools=FUNCTIONS)


def test_tools_that_are_written_as_text_come_before_the_question(load):
    prompt = assert_nothing_is_lost(load(TEMPLATES["has no tools"]), WITH_ANSWER, tools=FUNCTIONS)
    assert prompt.index("MARK_system") < prompt.index("MARK_tool2") < prompt.index("MARK_user1")


def test_a_very_long_conversation_loses_nothing(load):
    messages = [say("system" if n % 3 else "user", f"MARK_text{n}") for n in range(1200)]
    assert_nothing_is_lost(load(TEMPLATES["alternates"]), messages)


def test_a_template_that_no_adaptation_suits_refuses_the_request(load):
    with pytest.raises(RequestError, match="would leave out some of the messages"):
        render(load(template(only_if="loop.last")), WITH_ANSWER)
    with pytest.raises(RequestError, match="refused the messages: not that"):
        render(load(template(refuses_if="true")), WITH_ANSWER)


def test_a_template_gets_the_date_of_the_job(load):
    source = "{% if strftime_now is defined %}{{ strftime_now('%d %B %Y') }}{% endif %}"
    created_at = datetime(2020, 2, 29, 23, 59, tzinfo=UTC).timestamp()
    for stored in (source + template(), {"default": source + template()}):
        assert render(load(stored), [say("user", "?")], created_at) == "29 February 2020[user]?"


def test_the_last_message_can_be_continued(load):
    loaded = load(template(text="{{ m.content }}.") + "{{ '>' if add_generation_prompt }}")
    messages = [say("user", "?"), say("assistant", "The longest")]
    endings = {}, {"add_generation_prompt": False}, {"continue_final_message": True}
    prompts = [render(loaded, messages, **ending).partition("longest")[2] for ending in endings]
    assert prompts == [".>", ".", ""]
    with pytest.raises(Refusal, match="add_generation_prompt: It cannot be true"):
        render(loaded, messages, continue_final_message=True, add_generation_prompt=True)


def test_fields_that_the_model_would_not_see_are_ignored(load):
    part = {"type": "text", "text": "?", "prompt_cache_breakpoint": {"mode": "explicit"}}
    message = say("user", [part], id=7, opts={"shown": False}, function_call=None, images=[])
    assert render(load(template()), [message], verbosity="medium") == "[user]?"


@pytest.mark.parametrize("field", ["images", "function_call", "prefix"])
def test_a_field_that_the_model_should_see_is_refused_by_name(load, field):
    with pytest.raises(Refusal, match=rf"messages\[0\].{field} is not a supported"):
        render(load(template()), [say("user", "?", **{field: ["x"]})])


def test_verbosity_becomes_an_instruction(load):
    prompt = render(load(template()), [say("system", "a"), say("user", "?")], verbosity="low")
    assert prompt == "[system]a[system]Keep your answer brief.[user]?"


@pytest.mark.long
@pytest.mark.parametrize(
    "name", ["qwen3_5_think", "qwen3_5_nothink", "qwen3_thinking_2507", "qwen3_instruct_2507"]
)
def test_a_turn_that_a_real_qwen_template_writes_is_read_back(tmp_path, name):
    save_tokenizer(tmp_path, real_template(name), TAGS)
    tokenizer = Tokenizer(tmp_path, 5000)
    arguments = {"string": "7\n", "integer": 7, "boolean": True, "null": None, "array": ["é"]}
    schema = {"type": "object", "properties": {kind: {"type": kind} for kind in arguments}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    calls = [{"id": n, "function": {"name": "f", "arguments": json.dumps(arguments)}} for n in "ab"]
    body = {"messages": [say("user", "Hi")], "tools": tools, "reasoning_effort": "low"}
    turn = say("assistant", "Well.", reasoning_content="Hm.", tool_calls=calls)
    results = [say("tool", "Snow", tool_call_id=n) for n in "ab"]
    later = prompt_of(tokenizer, body | {"messages": [*body["messages"], turn, *results]})
    prompt = prompt_of(tokenizer, body)
    assert later.startswith(prompt)
    script = later.removeprefix(prompt).partition("<|im_end|>")[0] + "</s>"
    reasoning, content, called, _ = parts_of(answered(tokenizer, body, script))
    assert reasoning == (None if "instruct" in name else "Hm.")
    assert (content.strip(), called) == ("Well.", 2 * [("f", arguments)])
    answer = answered(tokenizer, body | {"reasoning_effort": "none"}, "yes</s>")
    assert parts_of(answer)[:2] == (None, "yes")
