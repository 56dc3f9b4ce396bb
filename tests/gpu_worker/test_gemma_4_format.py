"""Gemma 4's thought channel and tool calls are kept apart from its content."""

import json

import pytest

from gpu_worker.text.tokenizer import Tokenizer
from tests.support import tiny_model
from tests.support.answers import prompt_of
from tests.support.api_client import chat
from tests.support.real_templates import real_template
from tests.support.scripted_model import answered, counts_of, parts_of, require_resumes_anywhere
from tests.support.tool_requests import CALLED, REQUIRED, STRICT, TOOLS

Q, END, RESULT = '<|"|>', "<turn|>", "<|tool_response>"
SPECIAL = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", Q, END, RESULT]
OPENING = "<|channel>thought\n"
TEMPLATE = (
    "{{ '<|think|>' if enable_thinking }}{{ tools | tojson if tools }}{% for m in messages %}"
    "{% for c in m.tool_calls %}<|tool_call>{{ c.function | tojson }}{% endfor %}"
    "{{ m.content }}<turn|>{% endfor %}model:"
)
THOUGHT, EMPTY, YES = f"{OPENING}Hm é.\n<channel|>", f"{OPENING}<channel|>", f"yes{END}"
AUTO, OFF = {"tools": TOOLS}, {"reasoning_effort": "none"}


def call(arguments=f"{{city:{Q}Oslo{Q}}}", name="weather"):
    return f"<|tool_call>call:{name}{arguments}<tool_call|>"


JSON_CALL = call('{"city": "Oslo"}')


def save(folder, template):
    tiny_model.save_tokenizer(folder, template, (), SPECIAL)
    ends = Tokenizer(folder, 5000).added_tokens([END, RESULT])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": sorted(ends)}))
    return Tokenizer(folder, 5000)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return save(tmp_path_factory.mktemp("gemma"), TEMPLATE)


@pytest.mark.parametrize("body", [{}, {"choice": ["no", "yes"]}], ids=str)
@pytest.mark.parametrize(
    ("script", "reasoning"),
    [
        (THOUGHT + YES, "Hm é."),
        (EMPTY + YES, None),
        (YES, None),
        ([f"{OPENING}Hm é.{END}", THOUGHT + YES], "Hm é."),
        (["<|channel>\nHm", THOUGHT + YES], "Hm é."),
    ],
)
def test_the_thought_channel_is_reasoning(tokenizer, body, script, reasoning):
    assert parts_of(answered(tokenizer, chat(**body), script)) == (reasoning, "yes", [], "stop")


def test_a_later_thought_is_not_content(tokenizer):
    answer = answered(tokenizer, chat(**AUTO), f"{THOUGHT}a{THOUGHT}b{OPENING}{call()}{RESULT}")
    assert parts_of(answer) == ("Hm é.", "ab", [CALLED], "tool_calls")


def test_an_effort_sets_the_switch_and_none_closes_the_channel_at_once(tokenizer):
    assert "<|think|>" in prompt_of(tokenizer, chat(reasoning_effort="low"))
    assert "<|think|>" not in prompt_of(tokenizer, chat(**OFF))
    answer = answered(tokenizer, chat(**OFF), [THOUGHT, EMPTY + YES])
    assert (parts_of(answer)[:2], counts_of(answer)) == ((None, "yes"), (0, 4))


def test_a_budget_closes_the_channel(tokenizer):
    script = [f"{OPENING}Hm é. More", THOUGHT + YES]
    answer = answered(tokenizer, chat(reasoning={"max_tokens": 19}), script)
    assert (parts_of(answer)[:2], counts_of(answer)) == (("Hm é.", "yes"), (17, 21))


def test_a_call_closes_the_channel(tokenizer):
    script = [f"{OPENING}Hm é.{call()}", THOUGHT + call() + RESULT]
    assert parts_of(answered(tokenizer, chat(**AUTO), script))[:3] == ("Hm é.", None, [CALLED])


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("{}", {}),
        (f'{{a:{Q}"x",b:{{\\n\n<tool_call|>{Q}}}', {"a": '"x",b:{\\n\n<tool_call|>'}),
        (f"{{a:{Q}7{Q},b:7,c:-1e-3,d:{Q}{Q}}}", {"a": "7", "b": 7, "c": -0.001, "d": ""}),
        ("{a:[true,false,null,None,[]]}", {"a": [True, False, None, None, []]}),
        (f"{{ a b : [ {{c:1}} , {{{Q}d:{Q}:2}} ] }}", {"a b": [{"c": 1}, {"d:": 2}]}),
        ('{"a": "\\n", b:1}', {"a": "\n", "b": 1}),
    ],
)
def test_arguments_become_json(tokenizer, text, arguments):
    answer = answered(tokenizer, chat(**AUTO), f"Well.{call(text)}{call()}{RESULT}")
    assert parts_of(answer)[1:] == ("Well.", [("weather", arguments), CALLED], "tool_calls")


@pytest.mark.parametrize(
    "text",
    [
        call(name="other"),
        *map(call, [f"{{a:{Q}b}}", "{a:b}", "{a:1 b:2}", "{a:12x}", "{a}", "{a:[1}", "{a:NaN}"]),
        call("{a:" + "[" * 1200),
    ],
    ids=lambda text: text[:40],
)
def test_a_malformed_or_unknown_call_stays_in_the_content(tokenizer, text):
    assert parts_of(answered(tokenizer, chat(**AUTO), text + END))[1:] == (text, [], "stop")


@pytest.mark.parametrize("body", [AUTO | REQUIRED, STRICT], ids=["required", "strict"])
def test_arguments_are_held_to_their_schema_as_json(tokenizer, body):
    answer = answered(tokenizer, chat(**body), THOUGHT + 2 * JSON_CALL + RESULT)
    assert parts_of(answer) == ("Hm é.", None, [CALLED, CALLED], "tool_calls")
    with pytest.raises(AssertionError, match="The grammar forbids it"):
        answered(tokenizer, chat(**body), THOUGHT + JSON_CALL.replace("Oslo", "Rome"))


def test_the_model_never_writes_a_result_even_if_its_files_lack_the_end_token(tmp_path):
    tiny_model.save_tokenizer(tmp_path, TEMPLATE, (), SPECIAL)
    answer = answered(Tokenizer(tmp_path, 5000), chat(**AUTO), f"{call()}{RESULT}Snow")
    assert parts_of(answer)[1:] == (None, [CALLED], "tool_calls")


def test_an_answer_resumes_anywhere(tokenizer):
    require_resumes_anywhere(tokenizer, chat(**AUTO), f"{THOUGHT}a{THOUGHT}b{call()}{RESULT}")


@pytest.mark.long
@pytest.mark.parametrize("name", ["gemma4", *(f"gemma4_v{n}" for n in (3, 4, 5, 7, 8, 9, 10))])
def test_a_real_template_leaves_the_turn_open_after_a_result(tmp_path, name):
    tokenizer = save(tmp_path, real_template(name))
    arguments = {"a": [1.5, None, {"b": True}], "city": 'O"s,l}o'}
    calls = [{"id": "c", "function": {"name": "weather", "arguments": json.dumps(arguments)}}]
    asking = {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": calls}
    result = {"role": "tool", "tool_call_id": "c", "content": "Snow"}
    question, remark = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well."}
    for earlier, text in (([remark], "I will look."), ([], "I will look."), ([], None)):
        messages = [question, *earlier, asking | {"content": text}, result]
        body = {"messages": messages, "reasoning_effort": "low", **AUTO}
        prompt = prompt_of(tokenizer, body)
        assert prompt.removesuffix(OPENING).endswith(f"Snow{Q}}}<tool_response|>")
        assert prompt.rindex("<|turn>model") > prompt.rindex(END)
        # Older revisions show reasoning only in the message that has the calls.
        assert "Hm." in prompt or (text and name not in ("gemma4_v5", "gemma4_v10"))
    turn = prompt.partition("<|turn>model\n")[2].partition(RESULT)[0] + RESULT
    answer = answered(tokenizer, chat(reasoning_effort="low", **AUTO), turn)
    assert parts_of(answer) == ("Hm.", None, [("weather", arguments)], "tool_calls")
    script = THOUGHT.removeprefix(OPENING if prompt.endswith(OPENING) else "") + YES
    assert parts_of(answered(tokenizer, body, script))[:2] == ("Hm é.", "yes")


@pytest.mark.long
@pytest.mark.parametrize("name", ["gemma4", "gemma4_v10"])
def test_only_the_templates_own_stray_turn_ends_are_removed(tmp_path, name):
    quoted = f"a{END}\nb"
    tokenizer = save(tmp_path, real_template(name))
    calls = [{"id": "c", "function": {"name": "weather", "arguments": json.dumps({"x": quoted})}}]
    messages = [
        {"role": "user", "content": quoted},
        {"role": "assistant", "content": "It is 1"},
        {"role": "assistant", "content": "2 more", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "c", "content": quoted},
    ]
    prompt = prompt_of(tokenizer, {"messages": messages, **AUTO})
    assert prompt.count(quoted) == 3
    assert "<|turn>model\nIt is 1\n\n2 more<|tool_call>" in prompt
