"""A script that prints each command of the installed Headrace, with its options as a JSON schema.

A release's own interpreter runs this script, so the script imports nothing from the tests.
"""

import json

import typer
from pydantic import TypeAdapter

from headrace.cli import app


def describe_commands(command, name):
    schema = {"properties": {}, "required": []}
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for parameter in command.params:
        spellings = [*parameter.opts, *parameter.secondary_opts]
        if parameter in arguments:
            spellings = [f"argument {arguments.index(parameter) + 1}"]
        schema["properties"] |= dict.fromkeys(spellings, describe_parameter(parameter))
        schema["required"] += spellings if parameter.required else []
    commands = {name: schema}
    for word, subcommand in getattr(command, "commands", {}).items():
        commands |= describe_commands(subcommand, f"{name} {word}")
    return commands


def describe_parameter(parameter):
    schema = TypeAdapter(parameter.type_descriptor.annotation).json_schema()
    details = {"minimum": parameter.min, "maximum": parameter.max, "env": parameter.envvar}
    schema |= {name: value for name, value in details.items() if value is not None}
    return schema if parameter.required else schema | {"default": parameter.default}


if __name__ == "__main__":
    print(json.dumps(describe_commands(typer.main.get_command(app), "headrace"), default=str))
