"""A job's token counts, and the different field names under which each endpoint reports them."""

from typing import NamedTuple, Self

from jobs.model.job import Json


class Usage(NamedTuple):
    prompt: int = 0
    cached: int = 0  # This many of the prompt's tokens came from a cache.
    answer: int = 0

    @classmethod
    def of(cls, result: Json | None) -> Self:
        usage = (result or {}).get("usage") or {}
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
        prompt = usage.get("prompt_tokens") or usage.get("input_tokens") or 0
        answer = usage.get("completion_tokens") or usage.get("output_tokens") or 0
        return cls(prompt, details.get("cached_tokens", 0), answer)

    @property
    def total(self) -> int:
        return self.prompt + self.answer

    def for_completions(self) -> Json:
        return {
            "prompt_tokens": self.prompt,
            "completion_tokens": self.answer,
            "total_tokens": self.total,
            "prompt_tokens_details": {"cached_tokens": self.cached},
        }

    def for_responses(self) -> Json:
        return {
            "input_tokens": self.prompt,
            "input_tokens_details": {"cached_tokens": self.cached, "cache_write_tokens": 0},
            "output_tokens": self.answer,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": self.total,
        }

    def for_embeddings(self) -> Json:
        return {"prompt_tokens": self.prompt, "total_tokens": self.total}
