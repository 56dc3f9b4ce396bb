"""One claimed job on its way through the engine: from body to request, from tokens to response."""

import random
import time
from dataclasses import dataclass

from gpu_worker.detokenizer import Detokenizer
from gpu_worker.endpoints import ENDPOINTS
from gpu_worker.engine.request import FinishReason, Output, Request, Sampling
from gpu_worker.tokenizer import Tokenizer
from jobs.bodies import BODIES, GenerationBody
from jobs.claims import Attempt, Checkpoint, Claim
from jobs.job import Json


def request_id(attempt: Attempt) -> str:
    """Tokens still in the pipe from an earlier attempt must not join this one."""
    return f"{attempt.job_id}#{attempt.number}"


@dataclass(frozen=True)
class LoadedModel:
    name: str
    fingerprint: str
    tokenizer: Tokenizer
    max_length: int
    default_max_tokens: int | None = None

    @property
    def revision(self) -> str:
        """All that decides an answer, beside its request."""
        return f"{self.fingerprint} {self.max_length} {self.default_max_tokens}"


class Answer:
    def __init__(self, claim: Claim, model: LoadedModel) -> None:
        """Raises RequestError or Refusal if the job cannot run."""
        body, tokenizer = BODIES[claim.endpoint].read(claim.body, at=("body",)), model.tokenizer
        self._endpoint = endpoint = ENDPOINTS[claim.endpoint]
        prompt = endpoint.prompt(body, tokenizer)
        limit = body.token_limit or model.default_max_tokens or endpoint.default_max_tokens
        max_tokens = min(limit or model.max_length, model.max_length - len(prompt))
        saved = claim.checkpoint
        if not (saved and saved.weights == model.fingerprint and len(saved.tokens) < max_tokens):
            seed = random.getrandbits(63) if body.seed is None else body.seed
            saved = Checkpoint(model.fingerprint, seed, [])
        self.attempt, self.tier = claim.attempt, claim.tier
        self.estimated_tokens = claim.estimated_tokens
        self.request = Request(
            id=request_id(claim.attempt),
            prompt=prompt,
            max_tokens=max_tokens,
            sampling=_sampling(body, saved.seed),
            end_tokens=frozenset() if body.ignore_eos else tokenizer.end_tokens,
            priority=claim.tier.value,
            cache_salt=claim.tenant,
            generated=saved.tokens,
        )
        self._model = model
        self._stops = body.stop
        self._detokenizer = Detokenizer(
            tokenizer.decode, prompt if endpoint.continues_prompt else []
        )
        for token in saved.tokens:
            self._detokenizer.append(token)
        self._text = ""
        self._tokens = list(saved.tokens)
        self._num_saved = len(saved.tokens)

    @property
    def num_new_tokens(self) -> int:
        """Of this attempt."""
        return len(self._tokens) - len(self.request.generated)

    def take_checkpoint(self) -> Checkpoint | None:
        """None if the last one still holds."""
        if self._num_saved == len(self._tokens):
            return None
        self._num_saved = len(self._tokens)
        return Checkpoint(self._model.fingerprint, self.request.sampling.seed, self._tokens.copy())

    def take(self, output: Output) -> Json | None:
        """Add a token. Returns the endpoint's response if that ends the answer."""
        self._tokens.append(output.token)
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
            "model": self._model.name,
            "system_fingerprint": self._model.fingerprint,
            "choices": [{"index": 0, **choice, "logprobs": None, "finish_reason": reason}],
            "usage": {
                "prompt_tokens": len(self.request.prompt),
                "completion_tokens": len(self._tokens),
                "total_tokens": len(self.request.prompt) + len(self._tokens),
                "prompt_tokens_details": {"cached_tokens": cached_tokens},
            },
        }


def _sampling(body: GenerationBody, seed: int) -> Sampling:
    return Sampling(
        temperature=body.temperature,
        top_k=max(body.top_k, 0),
        top_p=body.top_p,
        min_p=body.min_p,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=body.repetition_penalty,
        seed=seed,
    )
