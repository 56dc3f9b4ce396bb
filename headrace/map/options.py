"""The options of `headrace map`, and the task that they describe."""

import csv
import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar

from typer import Option

from headrace.run.command import EstimateFlag
from jobs.model.errors import ConfigurationError
from jobs.model.job import Json

if TYPE_CHECKING:
    from headrace.map.tasks import RowTask

# A schema that has none of these keywords would allow any answer.
SHAPING_KEYWORDS = {"type", "properties", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}


@dataclass(frozen=True)
class OutputOptions:
    title: ClassVar[str] = "Options"

    output: Annotated[
        Path | None, Option(help="The table to write: .csv, .tsv, .jsonl or .parquet, or with .gz.")
    ] = None
    limit: Annotated[
        int | None, Option(min=1, max=10**12, help="Run only this many first rows, and show them.")
    ] = None
    estimate: EstimateFlag = False


@dataclass(frozen=True)
class TaskOptions:
    title: ClassVar[str] = "What to ask of each row"

    prompt: Annotated[
        str | None, Option(metavar="TEMPLATE", help="The user's message. {name} is a column.")
    ] = None
    prompt_file: Annotated[Path | None, Option(help="A file that holds the --prompt.")] = None
    system: Annotated[str | None, Option(metavar="TEMPLATE", help="The system message.")] = None
    image: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="Show the model the image whose path is here. Repeatable."),
    ] = None
    choices: Annotated[
        str | None, Option(metavar="A,B", help="Answer with one of these labels, and a confidence.")
    ] = None
    schema: Annotated[
        Path | None,
        Option(metavar="FILE", help="Answer with a column for each property of this JSON schema."),
    ] = None
    embed: Annotated[
        str | None, Option(metavar="TEMPLATE", help="Answer with the vector of this text.")
    ] = None
    max_tokens: Annotated[
        int | None, Option(min=1, max=2**31 - 1, help="The most tokens in an answer.")
    ] = None
    temperature: Annotated[
        float, Option(min=0, max=2, help="Above 0, answers are sampled, for each row anew.")
    ] = 0
    truncate: Annotated[
        bool,
        Option("--truncate", help="Shorten the cells of a row that is too long for the model."),
    ] = False
    column: Annotated[
        str | None, Option(help="The new column.", show_default="answer, or embedding")
    ] = None
    column_prefix: Annotated[
        str, Option(help="Text to put before the name of every new column.", show_default=False)
    ] = ""

    def task(self) -> "RowTask":
        from headrace.map.tasks import ChatSettings, EmbeddingTask, LabelTask, RecordTask, TextTask

        if sum(each is not None for each in (self.prompt, self.prompt_file, self.embed)) != 1:
            raise ConfigurationError("Give exactly one of --prompt, --prompt-file and --embed")
        if sum(each is not None for each in (self.choices, self.schema, self.embed)) > 1:
            raise ConfigurationError("Give at most one of --choices, --schema and --embed")
        if self.embed is not None:
            if self.system or self.temperature or self.image:
                raise ConfigurationError("--embed takes no --system, --temperature or --image")
            return EmbeddingTask(self.embed, self.column or "embedding")
        # An editor ends a file with a line break, which is no part of the prompt.
        prompt = _read_text(self.prompt_file).rstrip() if self.prompt_file else self.prompt
        settings = ChatSettings(
            prompt or "", self.system, self.temperature, self.max_tokens, self.image or ()
        )
        column = self.column or "answer"
        if self.choices is not None:
            return LabelTask(settings, column, _parse_choices(self.choices))
        if not self.schema:
            return TextTask(settings, column)
        task = RecordTask(settings, column, _read_schema(self.schema))
        if self.column and task.columns[0].name != self.column:
            raise ConfigurationError(
                "The schema's properties name the new columns, so give --column-prefix and not "
                "--column"
            )
        return task


@dataclass(frozen=True)
class TableOptions:
    title: ClassVar[str] = "Reading the table"

    sheet: Annotated[
        str | None,
        Option(help="The sheet of a workbook.", show_default="the one with the template's columns"),
    ] = None
    encoding: Annotated[
        str | None,
        Option(help="The encoding of a text file, such as cp1252.", show_default="UTF-8"),
    ] = None


def _read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except OSError as error:
        raise ConfigurationError(f"Cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigurationError(f"Cannot read {path}: it is not UTF-8 text") from None


def _parse_choices(text: str) -> list[str]:
    rows = csv.reader(text.splitlines(), skipinitialspace=True)
    options = [cell.strip() for row in rows for cell in row if cell.strip()]
    if len(options) < 2 or len(set(options)) < len(options):
        raise ConfigurationError(
            f"--choices should be two or more different labels with commas between, not {options}"
        )
    return options


def _read_schema(path: Path) -> Json:
    try:
        schema = json.loads(_read_text(path))
    except (ValueError, RecursionError) as error:
        raise ConfigurationError(f"{path} is not JSON: {error}") from None
    match schema:
        case {"json_schema": {"schema": inner}} | {"schema": inner}:
            schema = inner  # The file is an OpenAI `response_format`, or its `json_schema`.
    if not isinstance(schema, dict) or SHAPING_KEYWORDS.isdisjoint(schema):
        raise ConfigurationError(
            f"{path} is not a JSON schema, such as "
            '{"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}'
        )
    return schema
