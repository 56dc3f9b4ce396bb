"""Rewrites a conversation for a chat template that would drop or refuse a part of it.

After all the adaptations, only plain text is left, and the user and the assistant take turns.
"""

import hashlib
import json
import re
import secrets
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import groupby, pairwise, takewhile
from typing import NamedTuple

from gpu_worker.text.tool_calls import HARMONY, ParsedToolCall, ToolCallFormat, fill_in
from jobs.model.job import Json

# Mistral's templates take only ids of this many letters and digits.
CALL_ID_LENGTH = 9
# This marks the end of an assistant's text that its next message continues. It is random, so that
# no user's text has it.
CONTINUED = f"continued{secrets.token_hex(16)}"
STRAY_TURN_END = re.compile(rf"{CONTINUED}(<turn\|>\n(?!<\|turn>))?")


class TurnCall(NamedTuple):
    id: str
    name: str
    arguments: str
    # The template is given these parsed arguments. With None, it is given their text.
    parsed: Json | None


class Turn(NamedTuple):
    role: str
    text: str
    name: str = ""  # This names the speaker, or the function whose result this is.
    calls: tuple[TurnCall, ...] = ()
    call_id: str = ""
    reasoning: str = ""


class Dialogue(NamedTuple):
    turns: list[Turn]
    functions: Sequence[Json]
    must_call: bool
    call_format: ToolCallFormat


Adaptation = Callable[[Dialogue], Dialogue]


def _on_turns(rewrite: Callable[[list[Turn]], Iterator[Turn]]) -> Adaptation:
    return lambda dialogue: dialogue._replace(turns=list(rewrite(dialogue.turns)))


@_on_turns
def names_as_text(turns: list[Turn]) -> Iterator[Turn]:
    for turn in turns:
        is_named = turn.name and turn.text and turn.role != "tool"
        yield turn._replace(name="", text=f"{turn.name}: {turn.text}") if is_named else turn


@_on_turns
def short_call_ids(turns: list[Turn]) -> Iterator[Turn]:
    def short(call_id: str) -> str:
        return hashlib.sha256(call_id.encode()).hexdigest()[:CALL_ID_LENGTH]

    for turn in turns:
        calls = tuple(call._replace(id=short(call.id)) for call in turn.calls)
        yield turn._replace(calls=calls, call_id=short(turn.call_id) if turn.role == "tool" else "")


@_on_turns
def arguments_as_strings(turns: list[Turn]) -> Iterator[Turn]:
    for turn in turns:
        yield turn._replace(calls=tuple(call._replace(parsed=None) for call in turn.calls))


@_on_turns
def one_call_per_turn(turns: list[Turn]) -> Iterator[Turn]:
    """Give each call after a turn's first a turn of its own, just before that call's result."""
    later: dict[str, TurnCall] = {}
    for turn in turns:
        moved = [later.pop(turn.call_id)] if turn.call_id in later else []
        if turn.role != "tool":
            moved, later = [*later.values()], {}
        yield from (Turn("assistant", "", calls=(call,)) for call in moved)
        # Calls that share an id cannot be told apart, so they stay together.
        if len({call.id for call in turn.calls}) == len(turn.calls) > 1:
            later = {call.id: call for call in turn.calls[1:]}
            turn = turn._replace(calls=turn.calls[:1])
        yield turn
    yield from (Turn("assistant", "", calls=(call,)) for call in later.values())


def text_apart_from_calls(dialogue: Dialogue) -> Dialogue:
    turns = []
    for turn in dialogue.turns:
        if turn.text and turn.calls:
            turns.append(turn._replace(calls=()))
            # Harmony shows earlier reasoning only beside a call.
            reasoning = turn.reasoning if dialogue.call_format is HARMONY else ""
            turn = Turn(turn.role, "", calls=turn.calls, reasoning=reasoning)
        turns.append(turn)
    return dialogue._replace(turns=turns)


def calls_as_text(dialogue: Dialogue) -> Dialogue:
    def rewrite(turn: Turn) -> Turn:
        calls = [ParsedToolCall(call.name, call.arguments) for call in turn.calls]
        text = _join(turn.text, dialogue.call_format.write(calls))
        return turn._replace(text=text, calls=())

    return dialogue._replace(turns=[rewrite(t) if t.calls else t for t in dialogue.turns])


@_on_turns
def results_as_user(turns: list[Turn]) -> Iterator[Turn]:
    for turn in turns:
        label = f"Result of {turn.name or 'the function'}:"
        yield Turn("user", f"{label}\n{turn.text}") if turn.role == "tool" else turn


def tools_as_text(dialogue: Dialogue) -> Dialogue:
    """Describe the functions before the user's first message.

    If they follow the question, a small model copies its arguments from the schemas instead.
    """
    if not dialogue.functions:
        return dialogue
    example = fill_in(dialogue.call_format.call, "NAME", "{...}").join(dialogue.call_format.around)
    request = f"If you need a function, answer with only {example}. The functions are:"
    if dialogue.must_call:
        request = "Answer by calling a function, in JSON:"
    lines = [request, *(json.dumps(each, ensure_ascii=False) for each in dialogue.functions)]
    turns = dialogue.turns.copy()
    first = next((at for at, turn in enumerate(turns) if turn.role == "user"), 0)
    turns[first] = turns[first]._replace(text=_join("\n".join(lines), turns[first].text))
    return dialogue._replace(turns=turns, functions=())


@_on_turns
def merge_system_turns(turns: list[Turn]) -> Iterator[Turn]:
    return _merge(turns, ("system",))


@_on_turns
def later_system_as_user(turns: list[Turn]) -> Iterator[Turn]:
    system, rest = _split_leading_system(turns)
    yield from system
    yield from (turn._replace(role="user") if turn.role == "system" else turn for turn in rest)


@_on_turns
def system_as_user(turns: list[Turn]) -> Iterator[Turn]:
    for turn in turns:
        yield turn._replace(role="user") if turn.role == "system" else turn


@_on_turns
def merge_turns(turns: list[Turn]) -> Iterator[Turn]:
    return _merge(turns, ("user", "assistant"))


@_on_turns
def start_with_user(turns: list[Turn]) -> Iterator[Turn]:
    system, rest = _split_leading_system(turns)
    yield from system
    yield from rest if rest and rest[0].role == "user" else [Turn("user", ""), *rest]


def _split_leading_system(turns: list[Turn]) -> tuple[list[Turn], list[Turn]]:
    system = list(takewhile(lambda turn: turn.role == "system", turns))
    return system, turns[len(system) :]


def _merge(turns: list[Turn], roles: Collection[str]) -> Iterator[Turn]:
    """Join each run of turns that have no calls and the same speaker, in one of these roles."""
    for (role, name, has_calls), run in groupby(turns, lambda t: (t.role, t.name, bool(t.calls))):
        if role not in roles or has_calls:
            yield from run
        else:
            texts, thoughts = zip(*((turn.text, turn.reasoning) for turn in run), strict=True)
            yield Turn(role, _join(*texts), name, reasoning=_join(*thoughts))


def _join(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


# The adaptations apply in this order. Each maps to how far it takes the prompt from the form that
# the model was trained on, so that the most harmful are avoided first.
HARM: dict[Adaptation, int] = {
    names_as_text: 1,
    short_call_ids: 0,
    arguments_as_strings: 4,
    one_call_per_turn: 3,
    text_apart_from_calls: 3,
    calls_as_text: 7,
    results_as_user: 8,
    tools_as_text: 9,
    merge_system_turns: 0,
    later_system_as_user: 5,
    system_as_user: 6,
    merge_turns: 2,
    start_with_user: 1,
}


def adapt(dialogue: Dialogue, adaptations: Collection[Adaptation]) -> Dialogue:
    for adaptation in HARM:
        if adaptation in adaptations:
            dialogue = adaptation(dialogue)
    return dialogue


def fewest_adaptations(
    probe: Dialogue, enough: Collection[Adaptation], is_whole: Callable[[Dialogue], bool]
) -> set[Adaptation]:
    """Drop from `enough` each adaptation that the probe stays whole without."""
    needed, adapted = set(enough), adapt(probe, enough)
    singles = [{each} for each in sorted(HARM, key=HARM.__getitem__, reverse=True)]
    # Some templates take calls and results only together. Dropping one adaptation can also make
    # another needless, so each is tried twice.
    for dropped in 2 * [{calls_as_text, results_as_user}, *singles]:
        if dropped <= needed:
            without = adapt(probe, needed - dropped)
            if without == adapted or is_whole(without):
                needed, adapted = needed - dropped, without
    return needed


def render_for_gemma_4(dialogue: Dialogue, render: Callable[[Dialogue], str]) -> str:
    """Avoid two faults of Gemma 4's templates, which drop no text and so pass every probe.

    They write the text beside a call after the call's result, which leaves the model no open turn.
    The older ones also end the model's turn between two of its messages, and open no new one.
    """
    turns = text_apart_from_calls(dialogue).turns
    marked = turns.copy()
    for at, (turn, after) in enumerate(pairwise(turns)):
        if turn.role == after.role == "assistant" and not turn.calls:
            separator = "\n\n" if turn.text and after.text else ""
            marked[at] = turn._replace(text=turn.text.rstrip() + separator + CONTINUED)
    return STRAY_TURN_END.sub("", render(dialogue._replace(turns=marked)))
