"""The functions that a request offers, and which of them the answer may or must call."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field, PlainValidator, model_validator

from jobs.model.job import Json
from jobs.model.schema import Schema

MAX_TOOLS = 128


class Function(Schema):
    name: str = Field(min_length=1, max_length=128)
    description: str | None = None
    parameters: Json | None = None
    strict: Any = Field(None, description="Enforce the parameters even if the call is optional.")


class Tool(Schema):
    ignored_fields = frozenset({"cache_control"})

    type: Literal["function"]
    function: Function


class FunctionTool(Function):
    """A tool of the Responses API, which has its function's fields at the top level."""

    ignored_fields = frozenset({"output_schema"})
    ignored_values: ClassVar = {"defer_loading": (False,), "allowed_callers": (["direct"],)}

    type: Literal["function"]

    @model_validator(mode="before")
    @classmethod
    def _require_function(cls, given: Any) -> Any:
        if isinstance(given, dict) and (kind := given.get("type", "function")) != "function":
            raise ValueError(f"Only functions are supported, and this tool is {kind!a:.40}")
        return given


class ToolUse(NamedTuple):
    """What `tools`, `tool_choice` and `parallel_tool_calls` ask for together."""

    # The prompt describes these functions.
    offered: Sequence[Function] = ()
    # The answer may call these functions. Each is listed with the field that holds its parameters.
    allowed: Sequence[tuple[Function, str]] = ()
    is_required: bool = False
    may_repeat: bool = False


class _Choice(NamedTuple):
    mode: str
    names: list[str] | None = None
    is_single: bool = False


def tool_use(functions: Sequence[Function], given: Any, field: str, *, parallel: bool) -> ToolUse:
    """Combine a request's functions and its `tool_choice`, or raise ValueError if they conflict.

    `field` is where a function's parameters are in the request, with `{}` for the tool's index.
    """
    mode, names, is_single = _read_choice(given)
    allowed = [
        (function, field.format(index))
        for index, function in enumerate(functions)
        if mode != "none" and (names is None or function.name in names)
    ]
    if {*(names or ())} - {f.name for f in functions} or (mode == "required" and not allowed):
        raise ValueError("It asks for a tool that is not in tools")
    # A model that may choose is shown only the functions that it is allowed to call.
    offered = functions if mode == "required" else [function for function, _ in allowed]
    return ToolUse(offered, allowed, mode == "required", parallel and not is_single)


def _read_choice(given: Any) -> _Choice:
    """Read `tool_choice` in the form of either chat completions or the Responses API."""
    match given:
        case "none" | "auto" | "required":
            return _Choice(given)
        case {"type": "allowed_tools", "allowed_tools": dict(allowed)} if "type" not in allowed:
            return _read_choice(allowed | {"type": "allowed_tools"})
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
            return _Choice(mode, list(map(_name_in, tools)))
    return _Choice("required", [_name_in(given)], is_single=True)


def _name_in(given: Any) -> str:
    match given:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
        case {"type": "function", "name": str(name)}:
            return name
    raise ValueError("Input should be none, auto, required, a named function, or allowed_tools")


def _validate_choice(given: Any) -> Any:
    _read_choice(given)
    return given


ToolChoice = Annotated[Any, PlainValidator(_validate_choice, json_schema_input_type=str | Json)]
