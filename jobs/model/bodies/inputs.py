"""The type of a request's `prompt` or `input`: one or more texts, as strings or token ids."""

from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import PlainValidator

from jobs.model.estimate import BYTES_PER_TOKEN

MAX_INPUTS = 2048

Input = str | list[int]


def is_input(given: Any) -> bool:
    is_list = isinstance(given, list) and bool(given)
    return isinstance(given, str) or (
        is_list and all(type(token) is int and 0 <= token < 2**31 for token in given)
    )


def _validate_inputs(given: Any) -> Any:
    if not is_input(given):
        if not (isinstance(given, list) and given and all(map(is_input, given))):
            raise ValueError("Input should be a string, a list of token ids, or a list of either")
        if len(given) > MAX_INPUTS:
            raise ValueError(f"Input should have at most {MAX_INPUTS:,} items")
    return given


Inputs = Annotated[
    Any, PlainValidator(_validate_inputs, json_schema_input_type=Input | list[Input])
]


def as_list(inputs: Inputs) -> list[Input]:
    return [inputs] if isinstance(inputs, str) or isinstance(inputs[0], int) else list(inputs)


def text_for_estimate(given: Input) -> str:
    """Return the input as text, for estimating its token count and hashing its prefix.

    Each token id becomes BYTES_PER_TOKEN hex digits, so that the estimate counts it as one token.
    """
    if isinstance(given, str):
        return given
    return "".join([f"{token:08x}"[-BYTES_PER_TOKEN:] for token in given])


def estimate_tokens(texts: Iterable[str]) -> int:
    return sum(len(text.encode()) // BYTES_PER_TOKEN + 1 for text in texts)
