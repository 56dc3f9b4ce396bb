"""The requests that go into the engine, and the outputs and statistics that come out."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

FinishReason = Literal["stop", "length"]

# URGENT is the highest priority. A step with an urgent request is kept short, so that the request
# is answered soon.
URGENT = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """A request's sampling parameters. The defaults give greedy decoding."""

    temperature: float = 0.0
    top_k: int = 0  # 0 turns the top-k filter off.
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    # Each pair is a token and the amount to add to that token's logit.
    logit_bias: tuple[tuple[int, float], ...] = ()
    seed: int = 0

    @property
    def is_greedy(self) -> bool:
        # Dividing logits by a temperature this small could overflow, so treat it as zero.
        return self.temperature < 1e-5


class PromptImage(NamedTuple):
    """An image in a prompt, as the file that the user sent."""

    file: bytes
    digest: bytes  # This is a cryptographic hash of the file.
    # The image stands for this span of the prompt's tokens.
    start: int
    length: int


class ImageTokens(NamedTuple):
    """How a model's prompts hold images."""

    # The chat template writes this for each image, and the model's processor then expands it.
    marker: str
    # In the expanded text, each of the image's features has one of these tokens.
    placeholder: int


@dataclass(frozen=True, slots=True)
class Request:
    id: str
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    end_tokens: frozenset[int] = frozenset()
    # A lower number is a higher priority. The highest is 0 (URGENT).
    priority: int = 0
    # Only requests with the same salt share cached prefixes.
    cache_salt: str = ""
    # A resumed request continues after these tokens, which were generated earlier.
    generated: list[int] = field(default_factory=list)
    # The grammar is in any of the formats that llguidance accepts.
    grammar: str | None = None
    # This many generated tokens are reasoning. The grammar, `logit_bias` and `min_tokens` hold
    # after them, and penalties count afresh. None means that the reasoning has yet to end. The
    # grammar is then still compiled, so that a faulty one fails at once.
    answer_start: int | None = 0
    # Until the answer has this many tokens, no end token or stop token is sampled.
    min_tokens: int = 0
    # The caller aborts the request when it sees one of these tokens.
    stop_tokens: frozenset[int] = frozenset()
    # This many of the likeliest tokens are reported per position. None turns logprobs off.
    top_logprobs: int | None = None
    # These tokens are reported at each position too, after the likeliest ones.
    logprob_tokens: tuple[int, ...] = ()
    # If this is set, logprobs are also reported for each prompt token after the one at the position
    # `scored_from`. Only the tokens before that position can come from the prefix cache.
    scores_prompt: bool = False
    scored_from: int = 0
    # The requests that score a choice's options run one after another, and their prompts share this
    # many tokens. Each passes the partly filled page in which those tokens end to its successor.
    shared_length: int = 0
    has_successor: bool = False
    images: tuple[PromptImage, ...] = ()
    # For an encoder, this says which of two texts each token belongs to. Empty means the first.
    token_types: bytes = b""
    # An encoder leaves this many leading tokens, an instruction, out of its pooling.
    unpooled_tokens: int = 0


class Logprobs(NamedTuple):
    """One token's log probability, before any bias, penalty, grammar or temperature is applied."""

    logprob: float
    # These are the likeliest tokens at the same position and then the request's `logprob_tokens`,
    # each with its log probability.
    top: list[tuple[int, float]]


class Output(NamedTuple):
    """One generated token.

    This is a tuple for speed: a GPU engine sends tens of thousands a second through a pipe.
    """

    request_id: str
    token: int
    finish_reason: FinishReason | None
    # This many of the prompt's tokens came from the prefix cache.
    cached_tokens: int
    # This is empty unless the request asked for logprobs. The last entry is for this token, and any
    # entries before it are for the prompt's tokens.
    logprobs: tuple[Logprobs, ...] = ()


class Vector(NamedTuple):
    """The embedding of a request's prompt, or a classifier's logits for it."""

    request_id: str
    values: bytes  # The bytes are packed float32 values.


@dataclass(frozen=True)
class EngineCapacity:
    max_context: int
    # A prompt and its answer may total this many tokens, which is below `max_context` if the KV
    # cache is small.
    max_length: int
    slots: int
    # This is the length of a `Vector`, or 0 for a model that generates text.
    dimensions: int = 0
    image_tokens: ImageTokens | None = None  # This is None if the model takes no images.


@dataclass(frozen=True)
class Activity:
    """Statistics of an engine's last step."""

    # This counts the sequences that are still running after the step, by priority.
    running: Counter[int] = field(default_factory=Counter)
    sequences: int = 0
    tokens: int = 0
    preemptions: int = 0
    # This is the fraction of KV cache pages that sequences hold.
    kv_use: float = 0
