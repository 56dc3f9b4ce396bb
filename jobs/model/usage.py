"""A job's token counts, and the different field names under which each endpoint reports them."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple, Self

from jobs.model.job import Json


class Usage(NamedTuple):
    prompt: int = 0
    cached: int = 0  # This many of the prompt's tokens came from a cache.
    answer: int = 0
    reasoning: int = 0  # This many of the answer's tokens were reasoning.

    @classmethod
    def of(cls, result: Json | None) -> Self:
        """Read a result's usage. A count that an upstream server left out or garbled is 0."""
        usage = _field(result, "usage")
        details = _field(usage, "prompt_tokens_details", "input_tokens_details")
        answer_details = _field(usage, "completion_tokens_details", "output_tokens_details")
        counts = (
            _field(usage, "prompt_tokens", "input_tokens"),
            _field(details, "cached_tokens"),
            _field(usage, "completion_tokens", "output_tokens"),
            _field(answer_details, "reasoning_tokens"),
        )
        return cls(*(n if type(n) is int and 0 <= n < 2**31 else 0 for n in counts))

    @classmethod
    def sum_of(cls, usages: Iterable[Sequence[int]]) -> Self:
        """Add up stored usages. One from an earlier release may lack the last fields."""
        return cls(*map(sum, zip_longest(*usages, fillvalue=0)))

    @property
    def total(self) -> int:
        return self.prompt + self.answer

    def for_completions(self) -> Json:
        return {
            "prompt_tokens": self.prompt,
            "completion_tokens": self.answer,
            "total_tokens": self.total,
            "prompt_tokens_details": {"cached_tokens": self.cached},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning},
        }

    def for_responses(self) -> Json:
        return {
            "input_tokens": self.prompt,
            "input_tokens_details": {"cached_tokens": self.cached, "cache_write_tokens": 0},
            "output_tokens": self.answer,
            "output_tokens_details": {"reasoning_tokens": self.reasoning},
            "total_tokens": self.total,
        }

    def for_embeddings(self) -> Json:
        return {"prompt_tokens": self.prompt, "total_tokens": self.total}


def _field(parent: Any, name: str, other_name: str = "") -> Any:
    return parent.get(name) or parent.get(other_name) if isinstance(parent, dict) else None
