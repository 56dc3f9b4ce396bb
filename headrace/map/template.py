"""Templates, in which `{name}` stands for a row's value in a column."""

import re
from collections.abc import Mapping

# Braces around anything with a quote or a line break are text, so that JSON needs no escaping.
BRACES = re.compile(r'\{\{|\}\}|\{(?P<name>[^{}"\n]*[^{}"\s][ \t]*)\}')


class Template:
    """`{{` and a `}}` that closes it stand for single braces, as in Python's format strings."""

    def __init__(self, text: str) -> None:
        # Constant text comes before each name, and after the last one.
        self.constants, self.names = [""], list[str]()
        position = num_open = 0
        for match in BRACES.finditer(text):
            self.constants[-1] += text[position : match.start()]
            position = match.end()
            if match["name"]:
                self.names.append(match["name"])
                self.constants.append("")
            elif match[0] == "{{" or num_open:
                self.constants[-1] += match[0][0]
                num_open += 1 if match[0] == "{{" else -1
            else:
                self.constants[-1] += match[0]
        self.constants[-1] += text[position:]

    def render(self, cells: Mapping[str, str]) -> str:
        pieces = [self.constants[0]]
        for name, constant in zip(self.names, self.constants[1:], strict=True):
            pieces += cells[name], constant
        return "".join(pieces)
