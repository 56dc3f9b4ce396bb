"""The models that requests may name."""

from dataclasses import dataclass

from jobs.model.errors import Refusal


@dataclass(frozen=True, slots=True)
class Catalog:
    names: list[str]
    default: str | None

    def resolve(self, requested: str | None, param: str = "body.model") -> str:
        """Return the model that was requested, or the default if the request names none."""
        name = self.default if requested is None else requested
        if name in self.names:
            return name
        known = f"Known models: {', '.join(self.names) or 'none, since no worker has started yet'}."
        if name is None:
            raise Refusal(
                f"{param} is required unless exactly one model is served. {known}",
                code="missing_required_parameter",
                param=param,
            )
        raise Refusal(
            f"The model {name[:200]!r} is not known. {known}",
            code="model_not_found",
            param=param,
            status=404,
        )
