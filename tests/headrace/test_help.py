"""Every command's `--help` has a working example, and lists its essentials first."""

import re
import shlex

import pytest
import typer
from typer.testing import CliRunner

from headrace.cli import app
from tests.support.commands import commands_under

COMMANDS = dict(commands_under(typer.main.get_command(app)))


def help_of(name):
    return CliRunner().invoke(app, [*name.split(), "--help"]).stdout


@pytest.mark.parametrize("name", COMMANDS)
def test_each_example_parses(name):
    examples = re.findall(rf"(?m)^    headrace {name}(.*)", help_of(name))
    assert examples
    for example in examples:
        COMMANDS[name].make_context(name, shlex.split(example))


@pytest.mark.parametrize(
    ("name", "first"), [("serve", "--model"), ("run", "--output"), ("map", "--output")]
)
def test_options_come_in_groups_after_the_essential_one(name, first):
    text = help_of(name)
    assert re.search(r"(?m)^  (--[\w-]+)", text.partition("\nOptions:")[2])[1] == first
    assert re.search(r"(?s)\nEngine:\n  --device.*\nLimits:\n", text)
