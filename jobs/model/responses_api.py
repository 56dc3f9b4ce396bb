"""Builds the response object of OpenAI's Responses API.

The worker uses it for a job's result, and the API uses it when there is no result to show.
"""

from jobs.model.bodies import AnyResponseBody
from jobs.model.bodies.responses import as_items
from jobs.model.job import Json, Status

ENDPOINT = "/v1/responses"


def response_id(job_id: str) -> str:
    return f"resp_{job_id.removeprefix('job_')}"


def job_id_of(response_id: str) -> str:
    return f"job_{response_id.removeprefix('resp_')}" if response_id.startswith("resp_") else ""


def status_of(status: Status, result: Json | None) -> str:
    """Translate a job's status to the status of its response.

    OpenAI has no "expired", so that becomes "failed". A result carries its own status, which is
    "incomplete" if the answer reached its token limit.
    """
    return result["status"] if result else "failed" if status == Status.EXPIRED else status.value


def response_object(job_id: str, model: str, body: AnyResponseBody, status: str) -> Json:
    """Return a response object whose output and usage are still empty."""
    return {
        "id": response_id(job_id),
        "object": "response",
        "model": model,
        "status": status,
        "background": body.background,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
        "max_output_tokens": body.token_limit,
        "metadata": body.metadata,
        "output": [],
        "usage": None,
        **body.shown_settings,
    }


def input_of(body: Json) -> list[Json]:
    """Return the items that an accepted request gave its model, with those of earlier turns."""
    return [*(body.get("previous_items") or ()), *as_items(body["input"])]


def listed_input(job_id: str, body: Json) -> list[Json]:
    """Return a request's input as OpenAI lists it: each item has a type and an id of its own."""
    listed: dict[str, Json] = {}
    for number, given in enumerate(input_of(body)):
        item = {"type": "message", "status": "completed"}
        item |= {name: value for name, value in given.items() if value is not None}
        if not isinstance(item.get("id"), str) or item["id"] in listed:
            item["id"] = f"item_{job_id.removeprefix('job_')}_{number}"
        listed[item["id"]] = item | _content_as_parts(item)
    return list(listed.values())


def _content_as_parts(item: Json) -> Json:
    if not isinstance(text := item.get("content"), str):
        return {}
    is_answer = item.get("role") == "assistant"
    return {"content": [text_part(text) if is_answer else {"type": "input_text", "text": text}]}


def message_item(job_id: str, status: str, text: str | None = None) -> Json:
    return {
        "id": f"msg_{job_id.removeprefix('job_')}",
        "type": "message",
        "role": "assistant",
        "status": status,
        "content": [] if text is None else [text_part(text)],
    }


def text_part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def function_call_item(job_id: str, status: str, number: int, call: Json) -> Json:
    """Return the item for a tool call that is in the form of a chat completion."""
    stem = f"{job_id.removeprefix('job_')}_{number}"
    return {
        "id": f"fc_{stem}",
        "type": "function_call",
        "status": status,
        "call_id": call.get("id") or f"call_{stem}",
        "name": call["function"]["name"],
        "arguments": call["function"]["arguments"],
    }


def output_items(
    job_id: str, status: str, reasoning: str, text: str, calls: list[Json]
) -> list[Json]:
    """Return a response's output. It has a message unless it is all tool calls."""
    reasoning_status = "completed" if text or calls else status
    return [
        *([reasoning_item(job_id, reasoning_status, reasoning)] if reasoning else []),
        *([message_item(job_id, status, text)] if text or not calls else []),
        *(function_call_item(job_id, status, *each) for each in enumerate(calls)),
    ]


def reasoning_item(job_id: str, status: str, text: str | None = None) -> Json:
    return {
        "id": f"rs_{job_id.removeprefix('job_')}",
        "type": "reasoning",
        "status": status,
        "summary": [],
        "content": [] if text is None else [reasoning_part(text)],
    }


def reasoning_part(text: str) -> Json:
    return {"type": "reasoning_text", "text": text}
