"""The models and routes that requests may name."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from jobs.model.bodies import ENGINE_BODIES, PASS_THROUGH_BODIES
from jobs.model.bodies.base import Body
from jobs.model.errors import Refusal
from jobs.model.job import Json
from jobs.model.strict_json import Path


class ModelKind(StrEnum):
    """What a model can answer. The values are stored in the database."""

    GENERATOR = "generator"
    EMBEDDER = "embedder"
    RERANKER = "reranker"
    CLASSIFIER = "classifier"

    @classmethod
    def needed_by(cls, endpoint: str) -> "ModelKind":
        encoders = {
            "/v1/embeddings": cls.EMBEDDER,
            "/v1/rerank": cls.RERANKER,
            "/v1/classify": cls.CLASSIFIER,
        }
        return encoders.get(endpoint, cls.GENERATOR)


@dataclass(frozen=True, slots=True)
class Catalog:
    names: list[str]
    default: str | None  # This is the only model that is served, if there is exactly one.
    upstream: frozenset[str] = frozenset()  # These models run on upstream servers.
    # This maps a kind to the only model that can be of that kind, if there is exactly one.
    default_by_kind: Mapping[ModelKind, str] = field(default_factory=dict)
    # These models are served, but no worker has loaded them yet, so their kind is not known.
    loading: tuple[str, ...] = ()
    # This maps each model whose kind is known to that kind.
    kinds: Mapping[str, ModelKind] = field(default_factory=dict)
    # This maps each route to the model that was drawn for the job or batch at hand.
    routed: Mapping[str, str] = field(default_factory=dict)

    def default_for(self, endpoint: str) -> str | None:
        """Return the model for a request that names none, or None if that is ambiguous."""
        return self.default_by_kind.get(ModelKind.needed_by(endpoint), self.default)

    def read_body(self, endpoint: str, given: Json, at: Path, model: str | None = None) -> Body:
        """Check a body as closely as its model needs. `model` overrides the one that it names."""
        name = model or given.get("model") or self.default_for(endpoint)
        if isinstance(name, str) and self.routed.get(name, name) in self.upstream:
            if endpoint not in PASS_THROUGH_BODIES:
                message = f"{name!r} runs on an upstream server, so send {endpoint} to that server."
                raise Refusal(message, code="unsupported_endpoint", param="model")
            return PASS_THROUGH_BODIES[endpoint].read(given, at)
        return ENGINE_BODIES[endpoint].read(given, at)

    def resolve(
        self, requested: str | None, param: str = "body.model", endpoint: str | None = None
    ) -> str:
        """Return the model that runs a request. One that names none gets the default."""
        name = self._name_for(requested, endpoint)
        if name is not None and name in self.routed:
            return self.routed[name]
        if name in self.names:
            return name
        names = ", ".join(dict.fromkeys([*self.names, *self.routed]))
        known = f"Known models: {names or 'none, until a worker starts'}."
        if name is None:
            condition = "can answer this endpoint" if endpoint else "is served"
            if endpoint and self.loading:
                condition += f", which is not known before {self.loading[0]} has loaded"
            raise Refusal(
                f"{param} is required unless exactly one model {condition}. {known}",
                code="missing_required_parameter",
                param=param,
            )
        raise Refusal(
            f"The model {name[:200]!r} is not known. {known}",
            code="model_not_found",
            param=param,
            status=404,
        )

    def route_of(self, requested: str | None, endpoint: str) -> str | None:
        """Return the route through which `resolve` sends a request, if there is one."""
        return name if (name := self._name_for(requested, endpoint)) in self.routed else None

    def _name_for(self, requested: str | None, endpoint: str | None) -> str | None:
        if requested is not None:
            return requested
        return self.default_for(endpoint) if endpoint else self.default
