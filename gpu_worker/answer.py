"""One claimed job on its way through the engine: from body to request, from tokens to response."""

import random
import time

from gpu_worker.detokenizer import Detokenizer
from gpu_worker.endpoints import ENDPOINTS
from gpu_worker.engine.request import FinishReason, Output, Request, Sampling
from gpu_worker.tokenizer import Tokenizer
from jobs.bodies import BODIES, GenerationBody
from jobs.claims import Attempt, Claim
from jobs.job import Json


def request_id(attempt: Attempt) -> str:
    """Tokens still in the pipe from an earlier attempt must not join this one."""
    return f"{attempt.job_id}#{attempt.number}"


class Answer:
    def __init__(
        self, claim: Claim, model: str, tokenizer: Tokenizer, default_max_tokens: int | None
    ) -> None:
        """Raises RequestError or Refusal if the job cannot run."""
        body = BODIES[claim.endpoint].read(claim.body, at=("body",))
        self._endpoint = endpoint = ENDPOINTS[claim.endpoint]
        max_tokens = body.token_limit or default_max_tokens or endpoint.default_max_tokens
        self.attempt = claim.attempt
        self.request = Request(
            id=request_id(claim.attempt),
            prompt=endpoint.prompt(body, tokenizer),
            max_tokens=max_tokens or tokenizer.max_context,
            sampling=_sampling(body),
            end_tokens=frozenset() if body.ignore_eos else tokenizer.end_tokens,
            priority=claim.priority.value,
            cache_salt=claim.tenant,
        )
        self._model = model
        self._stops = body.stop
        self._detokenizer = Detokenizer(
            tokenizer.decode, self.request.prompt if endpoint.continues_prompt else []
        )
        self._text = ""
        self._num_tokens = 0

    def take(self, output: Output) -> Json | None:
        """Add a token. Returns the endpoint's response if that ends the answer."""
        self._num_tokens += 1
        reason = output.finish_reason
        if reason != "stop":  # an end token is counted, but is no part of the text
            self._detokenizer.append(output.token)
        if reason or self._stops:
            searched = len(self._text)
            self._text += self._detokenizer.read(final=reason is not None)
            if (cut := self._find_stop(searched)) is not None:
                self._text, reason = self._text[:cut], "stop"
        return self._response(reason, output.cached_tokens) if reason else None

    def _find_stop(self, searched: int) -> int | None:
        starts = (self._text.find(stop, max(0, searched - len(stop) + 1)) for stop in self._stops)
        return min((start for start in starts if start >= 0), default=None)

    def _response(self, reason: FinishReason, cached_tokens: int) -> Json:
        choice = self._endpoint.choice(self._text)
        return {
            "id": f"{self._endpoint.id_prefix}-{self.attempt.job_id.removeprefix('job_')}",
            "object": self._endpoint.object,
            "created": int(time.time()),
            "model": self._model,
            "choices": [{"index": 0, **choice, "logprobs": None, "finish_reason": reason}],
            "usage": {
                "prompt_tokens": len(self.request.prompt),
                "completion_tokens": self._num_tokens,
                "total_tokens": len(self.request.prompt) + self._num_tokens,
                "prompt_tokens_details": {"cached_tokens": cached_tokens},
            },
        }


def _sampling(body: GenerationBody) -> Sampling:
    return Sampling(
        temperature=body.temperature,
        top_k=max(body.top_k, 0),
        top_p=body.top_p,
        min_p=body.min_p,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=body.repetition_penalty,
        seed=random.getrandbits(63) if body.seed is None else body.seed,
    )
