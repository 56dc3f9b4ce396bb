"""Hypothesis strategies for the request bodies of the four endpoints.

Bodies generated from the schema alone seldom get past validation, and seldom combine features.
These bodies are mostly valid, and many of their values lie at the limits of what the API accepts.
"""

from hypothesis import strategies as st

from tests.support.tiny_model import SPECIAL

VOCABULARY_SIZE = 256 + len(SPECIAL)


def mostly(usual, *unusual):
    """Draw from the strategy `usual` about seven times in eight, and otherwise from `unusual`."""
    return st.integers(0, 7).flatmap(lambda n: st.sampled_from(unusual) if n == 5 else usual)


def one_of(*values):
    return st.sampled_from(values)


def some_of(fields, at_most):
    names = st.lists(st.sampled_from(list(fields)), max_size=at_most, unique=True)
    return names.flatmap(lambda chosen: st.fixed_dictionaries({n: fields[n] for n in chosen}))


def merged(*strategies):
    return st.tuples(*strategies).map(lambda parts: {k: v for p in parts for k, v in p.items()})


def short_list(items, min_size=1):
    return st.lists(items, min_size=min_size, max_size=3)


TEXT = mostly(
    st.text(min_size=1, max_size=20),
    *("", " ", "\0", "🙂" * 9, "{{ 1 / 0 }}", "<tool_call>{", "x" * 5000, *SPECIAL),
)
PHRASE = st.text(min_size=1, max_size=4)
TOKEN = mostly(st.integers(0, VOCABULARY_SIZE - 1), VOCABULARY_SIZE, 2**31 - 1)
INPUT = TEXT | short_list(TOKEN)
INPUTS = INPUT | short_list(INPUT)
MAX_TOKENS = mostly(st.integers(1, 12), 0, 2**31 - 1)
FRACTION = one_of(0, 5e-324, 1e-30, 1) | st.floats(0, 1)
PENALTY = one_of(-2, 2) | st.floats(-2, 2)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | PHRASE,
    lambda inner: short_list(inner, 0) | st.dictionaries(PHRASE, inner, max_size=2),
    max_leaves=4,
)

JSON_SCHEMA = st.recursive(
    st.one_of(
        st.fixed_dictionaries({"type": one_of("string", "integer", "number", "boolean", "null")}),
        st.fixed_dictionaries({"enum": short_list(JSON, 0)}),
        st.dictionaries(
            one_of("type", "const", "pattern", "minimum", "maxLength", "required", "properties"),
            JSON,
            max_size=2,
        ),
        one_of(
            {"$ref": "#"},
            {"$ref": "#/$defs/missing"},
            {"type": "integer", "minimum": 2, "maximum": 1},
            {"type": "string", "pattern": "("},
            {"type": "array", "minItems": 10**9},
        ),
    ),
    lambda inner: st.one_of(
        st.fixed_dictionaries({"type": st.just("array"), "items": inner}),
        st.fixed_dictionaries({"anyOf": short_list(inner, 0)}),
        st.dictionaries(PHRASE, inner, max_size=2).map(
            lambda fields: {"type": "object", "properties": fields, "required": list(fields)}
        ),
    ),
    max_leaves=3,
)

SAMPLING = some_of(
    {
        "temperature": one_of(0, 5e-324, 1e-30, 2) | st.floats(0, 2),
        "top_p": FRACTION,
        "min_p": FRACTION,
        "top_k": one_of(-1, 0, 1, 2, VOCABULARY_SIZE, VOCABULARY_SIZE + 1, 2**31 - 1),
        "presence_penalty": PENALTY,
        "frequency_penalty": PENALTY,
        "repetition_penalty": one_of(0.01, 1.1, 100),
        "seed": one_of(-(2**63), -1, 0, 2**63, 2**64 - 1),
        "stop": PHRASE | short_list(PHRASE, 0),
        "ignore_eos": st.booleans(),
        "stop_token_ids": short_list(TOKEN, 0),
        "min_tokens": one_of(0, 1, 5),
        "logit_bias": st.dictionaries(TOKEN.map(str), one_of(-100, 0.5, 100), max_size=3),
    },
    at_most=5,
)
STREAMING = one_of({}, {"stream": True}, {"stream": True, "stream_options": {"include_usage": 1}})
CHOICES = some_of({"n": mostly(st.integers(1, 3), 20)}, at_most=1)
PATTERNS = {
    "regex": one_of("", "a|", "[0-9]{3}", "é+", ".*", "(", "(?=a)", r"[^\s\S]", "a{99999}")
    | PHRASE,
    "choice": short_list(PHRASE),
    "guided_json": JSON_SCHEMA,
    "guided_grammar": one_of('root ::= "a"+', 'start: "a" start?', "root ::= root") | PHRASE,
}
REASONING = one_of(
    *({}, {}, {"reasoning": {"effort": "none"}}),
    *({"reasoning": {"max_tokens": budget}, "max_tokens": 80} for budget in (1, 25, 2**31 - 1)),
)

TOOL_NAME = one_of("f", 'a"b', "é")
TOOL = st.fixed_dictionaries(
    {"name": TOOL_NAME}, optional={"parameters": JSON_SCHEMA, "strict": st.booleans()}
).map(lambda function: {"type": "function", "function": function})
TOOL_CALL = st.fixed_dictionaries(
    {"name": TOOL_NAME, "arguments": one_of("{}", "[1]", "{", "")}
).map(lambda function: {"id": "call_1", "function": function})
TOOLS = st.fixed_dictionaries(
    {"tools": short_list(TOOL)},
    optional={
        "tool_choice": one_of("none", "required", {"type": "function", "function": {"name": "f"}}),
        "parallel_tool_calls": st.booleans(),
    },
)
MESSAGE = st.fixed_dictionaries(
    {
        "role": one_of("user", "system", "developer", "assistant", "tool"),
        "content": TEXT | short_list(TEXT.map(lambda text: {"type": "text", "text": text}), 0),
    },
    optional={"name": PHRASE, "tool_calls": short_list(TOOL_CALL, 0), "tool_call_id": PHRASE},
)
RESPONSE_FORMAT = st.just({"type": "json_object"}) | JSON_SCHEMA.map(
    lambda schema: {"type": "json_schema", "json_schema": {"schema": schema}}
)
TEXT_FORMAT = st.just({"type": "json_object"}) | JSON_SCHEMA.map(
    lambda schema: {"type": "json_schema", "schema": schema}
)
TEMPLATE_VARIABLES = st.dictionaries(
    one_of("mood", "tools", "messages", "tokenize", "chat_template", "self"), JSON, max_size=2
)

BODIES = {
    "/v1/chat/completions": merged(
        st.fixed_dictionaries({"messages": short_list(MESSAGE)}),
        some_of({"max_tokens": MAX_TOKENS, "chat_template_kwargs": TEMPLATE_VARIABLES}, at_most=2),
        one_of({}, {"logprobs": True}, {"logprobs": True, "top_logprobs": 20}),
        some_of({**PATTERNS, "response_format": RESPONSE_FORMAT}, at_most=1) | TOOLS,
        *(SAMPLING, STREAMING, CHOICES, REASONING),
        mostly(st.just({}), {"continue_final_message": True}, {"add_generation_prompt": False}),
    ),
    "/v1/completions": merged(
        st.fixed_dictionaries(
            {"prompt": INPUTS},
            optional={"max_tokens": MAX_TOKENS, "echo": st.booleans(), "logprobs": one_of(0, 20)},
        ),
        some_of(PATTERNS, at_most=1),
        *(SAMPLING, STREAMING, CHOICES),
    ),
    "/v1/responses": merged(
        st.fixed_dictionaries(
            {"input": TEXT | short_list(MESSAGE)},
            optional={"instructions": TEXT, "max_output_tokens": MAX_TOKENS},
        ),
        some_of({**PATTERNS, "text": st.fixed_dictionaries({"format": TEXT_FORMAT})}, at_most=1),
        *(SAMPLING, STREAMING, REASONING),
    ),
    "/v1/embeddings": st.fixed_dictionaries(
        {"input": INPUTS},
        optional={
            "encoding_format": one_of("float", "base64"),
            "dimensions": mostly(st.integers(1, 32), 33, 2**31 - 1),
            "truncate": st.booleans(),
        },
    ),
}
