"""Continues a conversation of the Responses API from `previous_response_id`.

The earlier items are copied into the new job when it is accepted. The job therefore runs even if
the earlier response is erased while it waits.
"""

import sqlalchemy as sa

from jobs.db.database import Database
from jobs.db.tables.jobs import BODY, jobs
from jobs.model import responses_api
from jobs.model.errors import Refusal
from jobs.model.job import Json
from jobs.model.strict_json import Path, field_name, to_json

PREVIOUS = sa.select(BODY, jobs.c.result, jobs.c.status).where(
    jobs.c.id == sa.bindparam("id"),
    jobs.c.tenant == sa.bindparam("tenant"),
    jobs.c.endpoint == responses_api.ENDPOINT,
)


class ResponseHistory:
    def __init__(self, database: Database, max_bytes: int) -> None:
        self._database, self._max_bytes = database, max_bytes

    def add_to(self, body: Json, endpoint: str, tenant: str, at: Path) -> Json:
        """Return the body with its `previous_items`, or the same body if it continues nothing."""
        if endpoint != responses_api.ENDPOINT or not (named := body.get("previous_response_id")):
            return body
        param = field_name((*at, "previous_response_id"))
        job_id = responses_api.job_id_of(str(named))
        previous = None
        if job_id.isascii() and job_id.isprintable():  # PostgreSQL would refuse a NUL, for one.
            with self._database.read() as connection:
                previous = connection.execute(PREVIOUS, {"id": job_id, "tenant": tenant}).first()
        if previous is None:
            message = f"{param} is {named!r:.100}, and there is no response with that id."
            raise Refusal(message, code="previous_response_not_found", param=param)
        if previous.result is None:
            message = f"{param} names a response that has no output, since it is {previous.status}."
            raise Refusal(message, code="invalid_value", param=param)
        items = responses_api.input_of(previous.body) + previous.result["output"]
        if len(to_json(items)) > self._max_bytes:
            message = (
                f"The conversation before {param} has more than {self._max_bytes:,} bytes "
                "(--max-request-bytes)."
            )
            raise Refusal(message, code="request_too_large", param=param, status=413)
        return body | {"previous_items": items}
