"""What `POST /v1/jobs` takes."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from pydantic import Field

from jobs.bodies import EndpointName
from jobs.bodies.base import Body
from jobs.cache import digest_of
from jobs.fleet import Catalog
from jobs.job import Json, Priority, PriorityName
from jobs.policies.estimate import Estimate
from jobs.policies.fallback import Fallback
from jobs.policies.outlook import Lane
from jobs.policies.terms import Terms
from jobs.schema import Metadata, Schema
from jobs.strict_json import Path, field_name

YEAR = 365 * 86_400


class Submission(Schema):
    endpoint: EndpointName = "/v1/chat/completions"
    body: Json = Field(description="Exactly what that endpoint takes.")
    priority: PriorityName = Field(
        "normal", description="If left out, no higher than the key may use."
    )
    expires_in: float | None = Field(None, gt=0, le=YEAR, description="Seconds that it may wait.")
    fallback_models: list[str] = Field(default_factory=list, max_length=8, fail_fast=True)
    fallback_after: float = Field(60, ge=0, le=YEAR, description="Seconds to wait for each model.")
    cache: bool = Field(False, description="Reuse the result of an identical job.")
    webhook_url: str | None = Field(None, description="Told when the job ends.")
    metadata: Metadata = Field(default_factory=dict)


class Source(NamedTuple):
    """How a body came."""

    path: Path  # to it, in the request
    priority: Priority  # unless another is asked for


AS_JOB = Source(("body",), Priority.NORMAL)
AS_CALL = Source((), Priority.HIGH)
IN_BACKGROUND = Source((), Priority.NORMAL)


@dataclass(frozen=True)
class NewJob:
    """A submission, with all that is worked out from it before it is stored."""

    submission: Submission
    lane: Lane
    estimate: Estimate
    fallback: Fallback | None
    digest: str | None
    may_skip_dispatch: bool  # only the dispatcher can hold a tenant to its cap

    @classmethod
    def of(
        cls,
        given: Submission,
        body: Body,
        tenant: str,
        terms: Terms,
        catalog: Catalog,
        source: Source = AS_JOB,
    ) -> Self:
        asked = given.priority if "priority" in given.model_fields_set else None
        priority = terms.priority(asked, source.priority)
        model = catalog.resolve(body.model, field_name((*source.path, "model")))
        others = [catalog.resolve(name, "fallback_models") for name in given.fallback_models]
        models = list(dict.fromkeys([model, *others]))
        return cls(
            given,
            Lane(model, priority, tenant),
            body.estimate,
            Fallback(models, given.fallback_after) if len(models) > 1 else None,
            digest_of(tenant, given.endpoint, body) if given.cache else None,
            may_skip_dispatch=priority == Priority.HIGH and terms.max_running is None,
        )
