"""Which model a job goes to when it has waited long enough for its own."""

from collections.abc import Collection
from typing import NamedTuple


class Fallback(NamedTuple):
    """It is stored as a JSON array, so fields may only be added at the end."""

    models: list[str]  # the job's own, and then the others
    seconds: float  # that it waits for each

    def next_model(self, current: str, served: Collection[str]) -> str:
        """It goes back only from a model with no worker, or it could circle for ever."""
        later = self.models[self.models.index(current) + 1 :]
        return next((m for m in (*later, current, *self.models) if m in served), current)
