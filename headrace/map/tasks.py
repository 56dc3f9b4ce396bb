"""What is asked of each row: free text, a label, a record or a vector.

A task turns a row's cells into a request, and the result into the values of the new columns.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from gpu_worker.engine.errors import RequestError
from headrace.map.schema_columns import conform, properties_of, type_of
from headrace.map.template import Template
from headrace.run.lines import MISMATCH, RequestFailure
from headrace.tables.table import NewColumn
from jobs.model.errors import ConfigurationError
from jobs.model.job import Json
from jobs.model.usage import Usage

# This maps each name in the templates to the text of a row's cell.
Cells = dict[str, str]


class RowTask:
    endpoint: ClassVar[str]
    rows_per_request: ClassVar[int] = 1
    templates: list[Template]  # They are in the order in which the model reads them.
    columns: list[NewColumn]
    images: Sequence[str] = ()  # These columns name images.

    @property
    def names(self) -> list[str]:
        in_text = (name for template in self.templates for name in template.names)
        return list(dict.fromkeys([*in_text, *self.images]))

    def text(self, cells: Cells) -> str:
        return "".join(template.render(cells) for template in self.templates)

    def body(self, rows: Sequence[Cells], url_of: Callable[[str], str] = str) -> Json:
        """`url_of` turns the cell of an image into its URL."""
        raise NotImplementedError

    def read(self, result: Json) -> list[list[Any]]:
        """Return the new values of each row in the request, or raise RequestFailure."""
        raise NotImplementedError


@dataclass(frozen=True)
class ChatSettings:
    prompt: str
    system: str | None
    temperature: float
    max_tokens: int | None
    images: Sequence[str] = ()


class TextTask(RowTask):
    endpoint = "/v1/chat/completions"

    def __init__(self, settings: ChatSettings, column: str, instruction: str = "") -> None:
        self.columns, self.images = [NewColumn(column, "string")], settings.images
        self.instruction = instruction and f"{instruction}\n\n"
        self._fields: Json = {"temperature": settings.temperature}
        if settings.max_tokens:
            self._fields["max_tokens"] = settings.max_tokens
        self._messages = {"system": Template(settings.system)} if settings.system else {}
        self._messages["user"] = prompt = Template(settings.prompt)
        # The instruction comes before the row's text, so that all rows share it in the cache.
        prompt.constants[0] = self.instruction + prompt.constants[0]
        self.templates = list(self._messages.values())

    def body(self, rows: Sequence[Cells], url_of: Callable[[str], str] = str) -> Json:
        (cells,) = rows
        messages: list[Json] = [
            {"role": role, "content": template.render(cells)}
            for role, template in self._messages.items()
        ]
        if self.images:
            # Images come first, so that all the questions about one share it in the cache.
            urls = [{"url": url_of(cells[name])} for name in self.images]
            parts: list[Json] = [{"type": "image_url", "image_url": url} for url in urls]
            messages[-1]["content"] = [*parts, {"type": "text", "text": messages[-1]["content"]}]
        return {"messages": messages, **self._fields}

    def read(self, result: Json) -> list[list[Any]]:
        choice = result["choices"][0]
        reason, message = choice.get("finish_reason"), choice["message"]
        if reason == "length" and not self._is_whole(message.get("content")):
            raise RequestFailure.cut_off(Usage.of(result).answer)
        if reason == "content_filter" or not isinstance(message.get("content"), str):
            cause = message.get("refusal") or f"It ended with {reason}."
            raise RequestFailure("no_answer", f"The model gave no whole answer. {cause}")
        return [self._values(message["content"], choice)]

    def _is_whole(self, text: str | None) -> bool:
        """Say whether an answer that has reached its token limit can only end there."""
        return False

    def _values(self, text: str, choice: Json) -> list[Any]:
        return [text]


class LabelTask(TextTask):
    def __init__(self, settings: ChatSettings, column: str, options: list[str]) -> None:
        listed = ", ".join(f'"{option}"' if "," in option else option for option in options)
        super().__init__(settings, column, f"Answer with exactly one of these labels: {listed}.")
        self.columns.append(NewColumn("confidence", "float64"))
        self._fields |= {"choice": options, "choice_probabilities": True}

    def _is_whole(self, text: str | None) -> bool:
        return [each for each in self._fields["choice"] if each.startswith(text or "")] == [text]

    def _values(self, text: str, choice: Json) -> list[Any]:
        if (label := text.strip()) not in self._fields["choice"]:
            raise RequestFailure(MISMATCH, f"The answer {text[:100]!r} is not one of the choices.")
        confidence = (choice.get("choice_probabilities") or {}).get(label)
        return [label, None if confidence is None else round(confidence, 6)]


class RecordTask(TextTask):
    def __init__(self, settings: ChatSettings, column: str, schema: Json) -> None:
        from gpu_worker.text.schemas import SchemaCache

        text = json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
        super().__init__(settings, column, f"Answer with JSON that matches this schema:\n{text}")
        if "properties" in schema:
            schema = {"type": "object"} | schema
        try:
            self._schema = SchemaCache().get(schema, "--schema")
        except RequestError as error:
            raise ConfigurationError(error.message) from None
        self._properties = properties_of(schema, schema)
        fields = self._properties or {column: schema}
        self.columns = [NewColumn(name, type_of(each, schema)) for name, each in fields.items()]
        named = {"name": "record", "schema": schema}
        self._fields["response_format"] = {"type": "json_schema", "json_schema": named}

    def _values(self, text: str, choice: Json) -> list[Any]:
        try:
            # An upstream server may not have held the answer to the schema.
            self._schema.check(text)
            answer = json.loads(text)
            values = map((answer or {}).get, self._properties) if self._properties else [answer]
            return [conform(v, column.type) for v, column in zip(values, self.columns, strict=True)]
        except RequestError as error:
            raise RequestFailure(error.code, error.message) from None
        except OverflowError:
            raise RequestFailure(MISMATCH, "A number is too large for its column.") from None


class EmbeddingTask(RowTask):
    endpoint = "/v1/embeddings"
    rows_per_request = 64

    def __init__(self, template: str, column: str) -> None:
        self.templates, self.columns = [Template(template)], [NewColumn(column, ["float32"])]

    def body(self, rows: Sequence[Cells], url_of: Callable[[str], str] = str) -> Json:
        return {"input": list(map(self.text, rows))}

    def read(self, result: Json) -> list[list[Any]]:
        items = sorted(result["data"], key=lambda item: item.get("index", 0))
        return [[list(map(float, item["embedding"]))] for item in items]
