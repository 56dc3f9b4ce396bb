"""Renders a conversation as a prompt with the model's chat template, and loses nothing of it.

What a template drops often depends on the order of the roles. Mistral's, for example, drops the
system message unless the user speaks last. So the template is probed with each new shape of
conversation, which has markers in place of its texts.
"""

import contextlib
import hashlib
import inspect
import json
import re
import secrets
from collections.abc import Collection, Iterable, Iterator
from datetime import UTC, datetime
from functools import partial
from itertools import count, groupby
from operator import itemgetter
from typing import Any

from gpu_worker.engine.errors import RequestError
from gpu_worker.text.adaptations import (
    HARM,
    Adaptation,
    Dialogue,
    Turn,
    TurnCall,
    adapt,
    fewest_adaptations,
    render_for_gemma_4,
    tools_as_text,
)
from gpu_worker.text.tool_calls import GEMMA_4, HARMONY, PLAIN, detect_format
from jobs.model.bodies.conversation import Conversation
from jobs.model.bodies.messages import Message, ToolCall
from jobs.model.bodies.tools import Function
from jobs.model.job import Json

NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
MARKER = re.compile("probe[0-9]+x")
DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
MAX_CACHED_SHAPES = 1024
# This stands for an image in a turn's text, while adaptations move that text about. It is random,
# so that no user's text has it.
IMAGE = f"image{secrets.token_hex(16)}"
# A longer conversation that needs adapting gets every adaptation, since a search would take long.
MAX_SEARCHED_TURNS = 1000


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        from transformers.utils.chat_template_utils import render_jinja_template

        self._tokenizer = tokenizer
        # transformers takes template variables as keyword arguments, next to its own parameters.
        # A request may not set those parameters: `chat_template` would replace the template itself.
        renderers = tokenizer.apply_chat_template, render_jinja_template
        self._reserved = {"messages", "self", "job_dates"}.union(
            *(inspect.signature(f).parameters for f in renderers)
        )
        self._date_formats = _take_over_dates(tokenizer)
        self.source = str(tokenizer.chat_template)
        self.is_harmony = HARMONY.opening in self.source
        self._adaptations_by_shape: dict[bytes, Collection[Adaptation]] = {}

        # These probes also compile the template before the first job needs it.
        question = Dialogue([Turn("user", "probe0x")], [_marked_function(count(1))], False, PLAIN)
        self._wants_parts = False
        plain_prompts = self._try(question) + self._try(question._replace(functions=()))
        self._wants_parts = "probe0x" not in plain_prompts
        call = Turn("assistant", "", calls=(TurnCall("a" * 9, "probe1x", "{}", {}),))
        shown = self._try(question) + self._try(question._replace(turns=[*question.turns, call]))
        # A model whose template knows of tools writes calls in its own format. None says that this
        # format is not known.
        self.call_format = detect_format(shown) if "probe1x" in shown else PLAIN

    def render(self, conversation: Conversation, created_at: float = 0) -> str:
        """Return the prompt. Any date in it is that of `created_at`, in UTC."""
        messages, tools, variables, ending = conversation
        if not self._tokenizer.chat_template:
            message = "This model has no chat template; use /v1/completions."
            raise RequestError("no_chat_template", message)
        if taken := self._reserved.intersection(variables):
            message = f"chat_template_kwargs cannot set {min(taken)}."
            raise RequestError("invalid_value", message)
        if not messages:
            raise RequestError("invalid_prompt", "The input has no message.")
        now = datetime.fromtimestamp(created_at, UTC)
        options = {
            "add_generation_prompt": ending == "new_turn",
            "continue_final_message": ending == "in_message",
            **variables,
        }
        functions = list(map(_describe, tools.offered))
        turns = list(map(_as_turn, with_results_in_order(messages)))
        dialogue = Dialogue(turns, functions, tools.is_required, self.call_format or PLAIN)
        render = partial(self._render_adapted, options=options, now=now)
        if self.call_format is GEMMA_4:
            return render_for_gemma_4(dialogue, render)
        return render(dialogue)

    def _render_adapted(self, dialogue: Dialogue, options: Json, now: datetime) -> str:
        adaptations = self._adaptations_for(dialogue, options)
        prompt = self._apply(adapt(dialogue, adaptations), options, now)
        # No probe shows what a template does on a keyword, such as SmolLM3's /system_override.
        if dialogue.functions and not any(each["name"] in prompt for each in dialogue.functions):
            prompt = self._apply(adapt(dialogue, {*adaptations, tools_as_text}), options, now)
        return prompt

    def _adaptations_for(self, dialogue: Dialogue, options: Json) -> Collection[Adaptation]:
        probe = _probe_like(dialogue)
        shape = hashlib.blake2b(repr((probe, options)).encode(), digest_size=16).digest()
        if (found := self._adaptations_by_shape.get(shape)) is None:
            if len(self._adaptations_by_shape) >= MAX_CACHED_SHAPES:
                self._adaptations_by_shape.clear()
            found = self._adaptations_by_shape[shape] = self._search(probe, options)
        return found

    def _search(self, probe: Dialogue, options: Json) -> Collection[Adaptation]:
        """Return the adaptations with which the prompt has every marker, or raise RequestError."""
        markers = set(MARKER.findall(repr(probe)))

        def is_whole(dialogue: Dialogue) -> bool:
            return markers.issubset(MARKER.findall(self._try(dialogue, options)))

        if is_whole(probe):
            return ()
        # A template for tools may refuse to run without them, so it is first tried with its own.
        for enough in (HARM.keys() - {tools_as_text}, HARM.keys()):
            if is_whole(adapt(probe, enough)):
                is_long = len(probe.turns) > MAX_SEARCHED_TURNS
                return enough if is_long else fewest_adaptations(probe, enough, is_whole)
        self._apply(adapt(probe, HARM), options)  # If the template gives a reason, this raises it.
        message = "The model's chat template would leave out some of the messages."
        raise RequestError("invalid_prompt", message)

    def _try(self, dialogue: Dialogue, options: Json | None = None) -> str:
        """Return the prompt, or nothing if the template refuses the dialogue."""
        with contextlib.suppress(RequestError):
            return self._apply(dialogue, options or {})
        return ""

    def _apply(self, dialogue: Dialogue, options: Json, now: datetime | None = None) -> str:
        tools = [{"type": "function", "function": each} for each in dialogue.functions]
        try:
            prompt: str = self._tokenizer.apply_chat_template(
                list(map(self._as_message, dialogue.turns)),
                tools=tools or None,
                tokenize=False,
                job_dates=[(now or datetime.now(UTC)).strftime(f) for f in self._date_formats],
                **options,
            )
        except Exception as error:  # A template is a program, so it may raise any exception.
            message = f"The model's chat template refused the messages: {error!s:.500}"
            raise RequestError("invalid_prompt", message) from error
        return prompt

    def _as_message(self, turn: Turn) -> Json:
        if self.is_harmony and turn.calls and turn.text and turn.reasoning:
            # The template takes one of the two beside a call, and writes either as analysis.
            turn = turn._replace(text=f"{turn.reasoning}\n\n{turn.text}", reasoning="")
        optional = {
            "name": turn.name,
            "thinking" if self.is_harmony else "reasoning_content": turn.reasoning,
            "tool_call_id": turn.call_id,
            "tool_calls": list(map(_as_template_call, turn.calls)),
        }
        content = _as_parts(turn.text) if self._wants_parts or IMAGE in turn.text else turn.text
        return {"role": turn.role, "content": content} | {k: v for k, v in optional.items() if v}


def _take_over_dates(tokenizer: Any) -> list[str]:
    """Make the template read each date from the list `job_dates`, and return those dates' formats.

    With the clock's date, an answer that resumes after midnight would get another prompt.
    transformers lets no function into a template, so its source is changed instead.
    """
    formats = []

    def replace(call: re.Match[str]) -> str:
        formats.append(call[2])
        return f"job_dates[{len(formats) - 1}]"

    if isinstance(source := tokenizer.chat_template, dict):
        tokenizer.chat_template = {name: DATE_CALL.sub(replace, source[name]) for name in source}
    elif source:
        tokenizer.chat_template = DATE_CALL.sub(replace, source)
    return formats


def _describe(function: Function) -> Json:
    return {
        "name": function.name,
        "description": function.description or "",
        "parameters": function.parameters or NO_PARAMETERS,
    }


def _as_parts(text: str) -> list[Json]:
    pieces = filter(None, re.split(f"({IMAGE})", text)) if text else [""]
    return [{"type": "image"} if p == IMAGE else {"type": "text", "text": p} for p in pieces]


def _as_turn(message: Message) -> Turn:
    return Turn(
        "system" if message.role == "developer" else message.role,
        message.text_with(IMAGE),
        message.name or "",
        tuple(map(_as_turn_call, message.tool_calls)),
        message.tool_call_id or "",
        message.reasoning_content or "",
    )


def _as_turn_call(call: ToolCall) -> TurnCall:
    name, text = call.function.name, call.function.arguments
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(text or "{}"), dict):
            # Encoding fails on a lone surrogate, in which case the arguments stay escaped text.
            spaced = json.dumps(parsed, ensure_ascii=False).encode().decode()
            return TurnCall(call.id, name, spaced, parsed)
    return TurnCall(call.id, name, text, None)


def _as_template_call(call: TurnCall) -> Json:
    arguments = call.arguments if call.parsed is None else call.parsed
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def with_results_in_order(messages: Iterable[Message]) -> list[Message]:
    """Name each result after its function, and put the results in the order of their calls.

    Most templates leave out the ids, so only the order tells the model which result is which.
    """
    ordered: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        if is_result and ordered:
            calls = ordered[-1].tool_calls
            places = {call.id: at for at, call in enumerate(calls)}
            found = [(places.get(result.tool_call_id or "", -1), result) for result in run]
            if len(places) == len(calls) and all(at >= 0 for at, _ in found):
                found.sort(key=itemgetter(0))
                run = [m.model_copy(update={"name": calls[at].function.name}) for at, m in found]
        ordered += run
    return ordered


def _probe_like(dialogue: Dialogue) -> Dialogue:
    """Return a dialogue of the same shape, with a new marker for each text that must be kept.

    Earlier reasoning has no marker, since models are trained to see only some of it, or none.
    """
    numbers, ids = count(), dict[str, str]()

    def mark(text: str) -> str:
        return text and f"probe{next(numbers)}x"

    def long_id(given: str) -> str:
        return given and ids.setdefault(given, f"call_{len(ids):028}")

    def marked_call(call: TurnCall) -> TurnCall:
        parsed = {"argument": mark("?")}
        has_object = call.parsed is not None
        return TurnCall(
            long_id(call.id), mark("?"), json.dumps(parsed), parsed if has_object else None
        )

    turns = [
        Turn(
            turn.role,
            mark(turn.text.replace(IMAGE, "")) + IMAGE * (IMAGE in turn.text),
            mark(turn.name) if turn.text and turn.role != "tool" else turn.name and "name",
            tuple(map(marked_call, turn.calls)),
            long_id(turn.call_id),
            turn.reasoning and "reasoning",
        )
        for turn in dialogue.turns
    ]
    functions = [_marked_function(numbers) for _ in dialogue.functions[:2]]
    return Dialogue(turns, functions, dialogue.must_call, dialogue.call_format)


def _marked_function(numbers: Iterator[int]) -> Json:
    name, description, parameter = (f"probe{next(numbers)}x" for _ in range(3))
    properties = {parameter: {"type": "string", "description": "Any text."}}
    parameters = {"type": "object", "properties": properties, "required": [parameter]}
    return {"name": name, "description": description, "parameters": parameters}
