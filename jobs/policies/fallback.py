"""Chooses the fallback models for a job or a batch that has waited too long for its own model."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

# A batch stops spilling to a model that has failed this many of its lines in a row.
MAX_SPILL_FAILURES = 16


class Fallback(NamedTuple):
    """A job's fallback settings.

    They are stored as a JSON array, so fields may only be added at the end.
    """

    models: list[str]  # The requested model comes first, and the fallback models follow.
    seconds: float  # After waiting this long to start on one model, the job may move to another.

    def after_retirements(self, heirs: Mapping[str, str]) -> "Fallback":
        """Put the successor of a retired own model in its place."""
        own, *others = self.models
        return self._replace(models=list(dict.fromkeys([heirs.get(own, own), *others])))

    def next_model(self, current: str, served: Collection[str]) -> str:
        """Return the next model in the list that has a worker, or else `current`.

        If neither `current` nor a later model has a worker, return the first earlier model that has
        one. Going back in any other case could make a job cycle through the models for ever.
        """
        # A job may have moved to the successor of a model that has since been served again.
        later = self.models[(self.models.index(current) if current in self.models else 0) + 1 :]
        return next((m for m in (*later, current, *self.models) if m in served), current)


class BatchFallback(NamedTuple):
    """A batch's fallback settings, and how long its lines have waited."""

    models: list[str]
    seconds: float
    waited: float

    def delays(self, own_model: str, usable: Collection[str]) -> dict[str, float]:
        """Return the seconds until each usable fallback model may take lines of `own_model`."""
        others = (model for model in self.models if model != own_model and model in usable)
        return {m: max(0, n * self.seconds - self.waited) for n, m in enumerate(others, start=1)}
