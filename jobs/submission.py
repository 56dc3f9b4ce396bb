"""What `POST /v1/jobs` takes."""

import json
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field

from jobs.bodies import BODIES, GenerationBody
from jobs.cache import digest_of
from jobs.fleet import Catalog
from jobs.job import Json, Priority
from jobs.policies.estimate import Estimate
from jobs.policies.fallback import Fallback
from jobs.policies.outlook import Lane
from jobs.policies.terms import Terms
from jobs.schema import Schema

MAX_METADATA_BYTES = 16 * 1024
YEAR = 365 * 86_400


def _small_enough(metadata: Json) -> Json:
    if len(json.dumps(metadata, ensure_ascii=False).encode()) > MAX_METADATA_BYTES:
        raise ValueError(f"Input should be at most {MAX_METADATA_BYTES:,} bytes of JSON")
    return metadata


EndpointName = Literal["/v1/chat/completions", "/v1/completions"]
PriorityName = Literal["high", "normal", "low"]
Metadata = Annotated[Json, AfterValidator(_small_enough)]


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

    def read_body(self) -> GenerationBody:
        return BODIES[self.endpoint].read(self.body, at=("body",))


@dataclass(frozen=True)
class NewJob:
    """A submission, with all that is worked out from it before it is stored."""

    submission: Submission
    lane: Lane
    estimate: Estimate
    fallback: Fallback | None
    digest: str | None

    @classmethod
    def of(
        cls, given: Submission, body: GenerationBody, tenant: str, terms: Terms, catalog: Catalog
    ) -> Self:
        asked = given.priority if "priority" in given.model_fields_set else None
        priority, model = terms.priority(asked, Priority.NORMAL), catalog.resolve(body.model)
        others = [catalog.resolve(name, "fallback_models") for name in given.fallback_models]
        models = list(dict.fromkeys([model, *others]))
        return cls(
            given,
            Lane(model, priority, tenant),
            body.estimate,
            Fallback(models, given.fallback_after) if len(models) > 1 else None,
            digest_of(tenant, given.endpoint, body) if given.cache else None,
        )
