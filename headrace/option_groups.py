"""Lets commands share options: a parameter that is a dataclass stands for all of its fields."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any, get_args

from typer.models import OptionInfo


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Expand each dataclass parameter of a command into one option for each of its fields.

    Every option can also be set by an environment variable, `HEADRACE_<NAME>`.
    """
    declared = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: p.annotation for name, p in declared.items() if is_dataclass(p.annotation)
    }
    options = [
        option.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, parameter in declared.items()
        for option in (
            inspect.signature(groups[name]).parameters.values() if name in groups else [parameter]
        )
    ]
    for option in options:
        if isinstance(declaration := get_args(option.annotation)[1], OptionInfo):
            declaration.envvar = f"HEADRACE_{option.name.upper()}"

    @functools.wraps(command)
    def flat_command(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    flat_command.__signature__ = inspect.Signature(options)  # type: ignore[attr-defined]
    flat_command.__annotations__ = {option.name: option.annotation for option in options}
    return flat_command
