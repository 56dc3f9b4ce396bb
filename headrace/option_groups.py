"""Lets commands share options: a parameter that is a dataclass stands for all of its fields.

`--help` lists a command's own options first, and then each group under the group's `title`.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any, get_args

from typer.core import TyperCommand
from typer.models import OptionInfo


class GroupedHelpCommand(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
                title = getattr(parameter, "rich_help_panel", None) or usual
                sections.setdefault(title, []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Expand each dataclass parameter of a command into one option for each of its fields.

    Every option can also be set by an environment variable, `HEADRACE_<NAME>`.
    """
    declared = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: p.annotation for name, p in declared.items() if is_dataclass(p.annotation)
    }
    options = [parameter for name, parameter in declared.items() if name not in groups]
    for group in groups.values():
        for option in inspect.signature(group).parameters.values():
            options.append(option)
            declaration = get_args(option.annotation)[1]
            declaration.rich_help_panel = declaration.rich_help_panel or group.title
    options = [option.replace(kind=inspect.Parameter.KEYWORD_ONLY) for option in options]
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
