import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from jobs.model.api_requests import EndpointRequest
from jobs.model.bodies.chat import ChatBody
from jobs.model.strict_json import nesting_depth
from tests.support.api_client import chat

TEXT = st.text('[]{}"\\aé', max_size=6)
VALUES = st.recursive(
    TEXT | st.none(), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner)
)
MANY = [1] * 1000


def depth_of(value):
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


@given(VALUES)
def test_nesting_is_measured_without_parsing_and_ignores_brackets_in_text(value):
    assert nesting_depth(json.dumps(value, ensure_ascii=False).encode()) == depth_of(value)


@pytest.mark.parametrize(
    ("schema", "request_"),
    [
        (ChatBody, chat() | {f"unknown {number}": 1 for number in range(1000)}),
        (ChatBody, chat(MANY)),
        (ChatBody, chat(stop=MANY)),
        (ChatBody, {"messages": MANY}),
        (EndpointRequest, {"event_types": MANY}),
    ],
)
def test_a_thousand_invalid_values_do_not_make_a_thousand_errors(schema, request_):
    with pytest.raises(ValidationError) as refusal:
        schema.model_validate(request_)
    assert refusal.value.error_count() <= len(schema.model_fields) + 2
