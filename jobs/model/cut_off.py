"""Recognises an answer that its token limit cut off, and raises the limit of its request."""

from jobs.model.bodies.pass_through import TOKEN_LIMITS
from jobs.model.job import Json
from jobs.model.usage import Usage

COMPLETIONS = "/v1/completions"


def reached_limit(result: Json | None) -> bool:
    """Say whether a token limit ended any choice. An upstream result may have any shape."""
    if not result:
        return False
    if result.get("status") == "incomplete":
        return result.get("incomplete_details") != {"reason": "content_filter"}
    return _num_cut_choices(result) > 0


def only_scores(endpoint: str, body: Json) -> bool:
    """Say whether a request asks for no tokens. It reaches its limit, but nothing is cut off."""
    return endpoint == COMPLETIONS and body.get("max_tokens") == 0


def with_larger_limit(endpoint: str, body: Json, limit: int, result: Json) -> Json:
    """Raise each token limit that the body has to at least `limit`, or give the body that limit."""
    given = {name: body[name] for name in TOKEN_LIMITS if isinstance(body.get(name), int | float)}
    if not given:
        # A default cut the result off, and the new limit must not be below that default.
        limit = max(limit, Usage.of(result).answer // max(_num_cut_choices(result), 1))
        return body | {"max_output_tokens" if endpoint == "/v1/responses" else "max_tokens": limit}
    return body | {name: max(value, limit) for name, value in given.items()}


def _num_cut_choices(result: Json) -> int:
    choices = result["choices"] if isinstance(result.get("choices"), list) else []
    return sum(isinstance(c, dict) and c.get("finish_reason") == "length" for c in choices)
