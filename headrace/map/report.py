"""What `headrace map` tells the user: advice before it runs, and its rows and failures after."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from rich.console import Console
from rich.table import Table
from rich.text import Text

from headrace.console import one_line
from headrace.map.mapped_table import MappedTable
from headrace.map.prompt_store import PromptStore, StoredAnswer
from headrace.map.tasks import LabelTask, TextTask
from headrace.run.lines import CUT_OFF
from headrace.tables.table import as_text

# Each row also computes about this much of a chat template and of a partly shared KV cache page.
OVERHEAD_CHARACTERS = 70
# A shorter text, such as a closing question, often belongs after the columns.
MIN_MOVABLE_CHARACTERS = 200
MIN_SPEED_UP = 1.2
# A shown row has this much of each cell of the input, and of each answer.
SHOWN_INPUT, SHOWN_ANSWER = 100, 1000
# With an output file, no more rows than this are shown.
MAX_SHOWN_ROWS = 50


def advice_on(mapped: MappedTable) -> Iterator[str]:
    if empty := mapped.num_empty_rows:
        yield f"{empty:,} of the rows have nothing in the template's columns. They still run."
    if not isinstance(task := mapped.task, TextTask) or not any(t.names for t in task.templates):
        return
    first = next(n for n, template in enumerate(task.templates) if template.names)
    constants = [text for template in task.templates[first:] for text in template.constants]
    movable = sum(map(len, constants[1:]))
    if first < len(task.templates) - 1:
        movable -= len(task.instruction)  # `map` adds this, so the user cannot move it.
    own = mapped.num_characters / mapped.table.num_rows + OVERHEAD_CHARACTERS
    if movable >= MIN_MOVABLE_CHARACTERS and (speed_up := 1 + movable / own) >= MIN_SPEED_UP:
        part = "the run" if isinstance(task, LabelTask) else "reading the prompts"
        yield (
            f"The template has {movable:,} constant characters after {{{task.names[0]}}}, which "
            f"are computed again for each row. With them first, {part} would be faster, by about "
            f"{speed_up:.1f} times."
        )


@dataclass
class RowSummary:
    num_rows: int = 0
    # These count the rows that failed by their error code, and hold the first example of each.
    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    has_too_long: bool = False
    # The output does not mark the truncated rows, so the first of them are listed.
    truncated: list[int] = field(default_factory=list)
    num_truncated: int = 0

    @property
    def num_failed(self) -> int:
        return self.counts.total()

    def add(self, answers: Iterable[StoredAnswer]) -> None:
        for _, failure, is_truncated in answers:
            self.num_rows += 1
            if failure:
                self.counts[failure.code] += 1
                if failure.code not in self.examples:
                    self.examples[failure.code] = f"row {self.num_rows:,}: {failure.message}"
                    self.has_too_long |= failure.is_too_long
            elif is_truncated:
                self.num_truncated += 1
                if self.num_truncated <= MAX_SHOWN_ROWS:
                    self.truncated.append(self.num_rows)

    def details(self) -> Iterator[str]:
        for code, count in self.counts.most_common():
            yield one_line(f"  {count:,} failed with {code}, such as {self.examples[code]}")
        if self.truncated:
            rows = ", ".join(map(str, self.truncated))
            more = ", …" if self.num_truncated > MAX_SHOWN_ROWS else ""
            yield f"  {self.num_truncated:,} truncated to fit: row {rows}{more}"

    def remedies(self) -> str:
        options = ["a larger --max-tokens"] * (CUT_OFF in self.counts)
        options += ["--truncate"] * self.has_too_long
        return f", and you may add {' or '.join(options)}" if options else ""


def print_rows(mapped: MappedTable, store: PromptStore, most: int | None) -> None:
    """Print the cells that the templates use, and the new ones."""
    names = [mapped.table.columns[index] for index in mapped.used]
    sizes = [SHOWN_INPUT] * len(names)
    for name, kind in mapped.added:
        names.append(name)
        sizes.append(SHOWN_INPUT if kind == ["float32"] else SHOWN_ANSWER)
    shown = Table(box=None, pad_edge=False)
    for name in names:
        shown.add_column(Text(one_line(name)), overflow="fold")
    rows = (
        row
        for block, answers in mapped.answered_blocks(store)
        for row in zip(*map(block.column, mapped.used), *mapped.new_values(answers), strict=True)
    )
    for row in islice(rows, most):
        shown.add_row(*map(_shortened, map(as_text, row), sizes))
    console = Console()
    # A file or a pipe has no width, and its rows are easier to search if they are not wrapped.
    console.width = console.width if console.is_terminal else sum(sizes) * 10
    console.print(shown)


def _shortened(text: str, size: int) -> Text:
    return Text(one_line(text if len(text) <= size else f"{text[:size]}…"))
