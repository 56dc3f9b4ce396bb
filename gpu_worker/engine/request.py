"""What goes into the engine, and what comes out."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

FinishReason = Literal["stop", "length"]

# The highest priority. A step that has such a request is kept short, so that it is answered soon.
URGENT = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """How to choose each token. The defaults choose the likeliest."""

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()  # tokens, and what is added to their logits
    seed: int = 0

    @property
    def is_greedy(self) -> bool:
        return self.temperature < 1e-5  # a smaller one would only overflow


@dataclass(frozen=True, slots=True)
class Request:
    id: str
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    end_tokens: frozenset[int] = frozenset()
    priority: int = 0  # lower goes first, and steps shrink for 0
    cache_salt: str = ""  # only requests with the same salt share cached prefixes
    generated: list[int] = field(default_factory=list)  # the start of an answer to go on with
    grammar: str | None = None  # in one of llguidance's formats
    top_logprobs: int | None = None  # None asks for no log probabilities at all
    scores_prompt: bool = False  # it asks for those of the prompt too


class Logprobs(NamedTuple):
    """Of one token, by the model alone: before any bias, penalty, grammar or temperature."""

    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens in its place


class Output(NamedTuple):
    """One generated token. A tuple, since a GPU sends tens of thousands a second down a pipe."""

    request_id: str
    token: int
    finish_reason: FinishReason | None
    cached_tokens: int  # how much of the prompt came from the prefix cache
    logprobs: tuple[Logprobs, ...] = ()  # its own comes last, after any of the prompt's


class Vector(NamedTuple):
    """What an encoder makes of a request's prompt."""

    request_id: str
    values: bytes  # float32


@dataclass(frozen=True)
class EngineCapacity:
    max_context: int
    max_length: int  # less than that, if the KV cache is small
    slots: int
    dimensions: int = 0  # of its vectors, if it embeds


@dataclass(frozen=True)
class Activity:
    """Of an engine's last step."""

    running: Counter[int] = field(default_factory=Counter)  # after it, by priority
    sequences: int = 0
    tokens: int = 0
    preemptions: int = 0
    kv_use: float = 0  # the share of pages that are held
