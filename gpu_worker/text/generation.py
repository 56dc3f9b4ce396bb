"""The answer to a job that generates text.

Each choice is one engine request. The choices of a prompt can share that prompt's KV cache pages.
"""

import random
import time
from typing import Any

from gpu_worker.engine.errors import RequestError
from gpu_worker.engine.request import Output, Sampling
from gpu_worker.text.answer import Answer
from gpu_worker.text.choice import Choice
from gpu_worker.text.endpoints import ENDPOINTS
from gpu_worker.text.loaded_model import LoadedModel
from jobs.model.attempt import Checkpoint, Claim, Delta, TokenTimes
from jobs.model.bodies.base import GenerationBody
from jobs.model.job import STREAM_INTERRUPTED, Json
from jobs.model.usage import Usage

DEFAULT_SAMPLING = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}
# Choice i samples with the job's seed plus i times this stride. The stride exceeds the range of a
# job's seed, so choices of jobs with different seeds never get the same seed.
CHOICE_SEED_STRIDE = 2**65
# A result is held in memory and stored whole, so its size is limited.
MAX_RESULT_TOKENS = 16_000_000
# One logprob entry in a result takes about as much space as this many tokens of text.
TOKENS_PER_LOGPROB = 32


class Generation(Answer):
    def __init__(self, claim: Claim, body: GenerationBody, model: LoadedModel) -> None:
        super().__init__(claim)
        self._body, self._model, self._claimed_at = body, model, time.monotonic()
        self._endpoint = ENDPOINTS[claim.endpoint](claim.attempt.job_id, body, model)
        self._input = self._endpoint.build_input()
        self._choice_cap = self._max_choice_tokens()
        if body.num_top_logprobs is not None:
            model.tokenizer.prepare_bytes()
        self._num_deltas, self._num_saved_tokens = claim.num_deltas, 0
        self._changed_choices: dict[int, Choice] = {}
        if not (claim.checkpoint and self._resume(claim.checkpoint)):
            if claim.num_deltas:
                raise RequestError(
                    STREAM_INTERRUPTED,
                    "The worker that streamed the start of the answer has gone, and the one that "
                    "took over has other weights or a shorter context. Send the request again.",
                )
            seed = random.getrandbits(63) if body.seed is None else body.seed
            self._resume(Checkpoint(model.fingerprint, seed, []))
        for choice in self._choices:
            if not choice.finish_reason:
                self._add_choice_request(choice)

    def add_output(self, output: Output) -> int:
        choice = self._choices[index := self.unfinished[output.request_id]]
        is_first = choice.cached_tokens is None and index % self._body.num_choices == 0
        choice.add_output(output)
        self._changed_choices[index] = choice
        self.num_new_tokens += 1
        if self.num_new_tokens == 1 or choice.finish_reason:
            self._record_token_times()
        if choice.finish_reason:
            del self.unfinished[output.request_id]
        return 1 + is_first * len(choice.prompt.tokens)

    def take_checkpoint(self) -> Checkpoint | None:
        if self._num_saved_tokens == self.num_new_tokens:
            return None
        self._num_saved_tokens = self.num_new_tokens
        # A streamed job's tokens are saved with its deltas, so the checkpoint omits them.
        progress = [] if self._body.stream else [choice.progress() for choice in self._choices]
        return Checkpoint(self._model.fingerprint, self._seed, progress)

    def take_deltas(self) -> list[Delta]:
        deltas = []
        while self._body.stream and self._changed_choices:
            if unsent := self._changed_choices.pop(next(iter(self._changed_choices))).take_unsent():
                span, progress = unsent
                self._num_deltas += 1
                checkpoint = Checkpoint(self._model.fingerprint, self._seed, [progress])
                deltas.append(Delta(self._num_deltas, self._endpoint.delta(span), checkpoint))
        return deltas

    def response(self) -> Json:
        first_choices = self._choices[:: self._body.num_choices]
        usage = Usage(
            prompt=sum(len(choice.prompt.tokens) for choice in first_choices),
            cached=sum(choice.cached_tokens or 0 for choice in first_choices),
            answer=sum(len(choice.tokens) for choice in self._choices),
        )
        return self._endpoint.response([choice.whole() for choice in self._choices], usage)

    def _record_token_times(self) -> None:
        seconds = time.monotonic() - self._claimed_at
        first = self.token_times.first_token if self.token_times else seconds
        # This is the mean number of tokens that a choice has generated, not counting its first.
        later_tokens = self.num_new_tokens / len(self.requests) - 1
        self.token_times = TokenTimes(
            first, (seconds - first) / later_tokens if later_tokens >= 1 else None
        )

    def _resume(self, saved: Checkpoint) -> bool:
        """Rebuild the choices from a checkpoint. Return False if this worker cannot continue it."""
        if saved.weights != self._model.fingerprint:
            return False
        prompts = [prompt for prompt in self._input.prompts for _ in range(self._body.num_choices)]
        self._seed = saved.seed
        self._choices = [
            Choice(index, prompt, self._body, self._model.tokenizer, self._input.tool_parser)
            for index, prompt in enumerate(prompts)
        ]
        for progress in saved.progress:
            self._choices[progress.choice].replay(progress)
        return all(c.finish_reason or len(c.tokens) < self._max_tokens(c) for c in self._choices)

    def _max_choice_tokens(self) -> int:
        """Return the most tokens that each choice may have if the result is to fit its size limit.

        Raise RequestError if no token fits, or if the body's token limit is still larger than that
        after being capped at the model's maximum length.
        """
        body, prompts, top = self._body, self._input.prompts, self._body.num_top_logprobs
        size_per_token = 1 if top is None else TOKENS_PER_LOGPROB * (top + 1)
        max_result_tokens = MAX_RESULT_TOKENS // size_per_token
        echoed = sum(len(prompt.tokens) for prompt in prompts if prompt.echo is not None)
        longest = (max_result_tokens // body.num_choices - echoed) // len(prompts)
        if longest < min(body.token_limit or 1, self._model.max_length):
            raise RequestError(
                "result_too_large",
                f"Such a result holds {max_result_tokens:,} tokens, over all its choices. "
                "Ask for fewer tokens, choices or logprobs.",
            )
        return longest

    def _max_tokens(self, choice: Choice) -> int:
        model = self._model
        defaults = model.default_max_tokens, self._endpoint.default_max_tokens
        limits = self._body.token_limit, *defaults, model.defaults.get("max_tokens")
        limit: int = next((limit for limit in limits if limit is not None), model.max_length)
        return min(max(limit, 1), self._choice_cap, model.max_length - len(choice.prompt.tokens))

    def _add_choice_request(self, choice: Choice) -> None:
        body, grammar = self._body, self._input.grammar
        ends = frozenset() if body.ignore_eos and not grammar else self._model.tokenizer.end_tokens
        seed = self._seed + choice.index * CHOICE_SEED_STRIDE
        self._add_request(
            choice.index,
            choice.prompt.tokens,
            self._max_tokens(choice),
            sampling=_sampling(body, self._model.defaults, seed),
            end_tokens=ends,
            generated=choice.tokens.copy(),
            grammar=grammar,
            top_logprobs=body.num_top_logprobs,
            scores_prompt=choice.scores_prompt and not choice.tokens,
        )


def _sampling(body: GenerationBody, defaults: Json, seed: int) -> Sampling:
    settings: dict[str, Any] = {
        name: defaults.get(name, fallback) if (given := getattr(body, name)) is None else given
        for name, fallback in DEFAULT_SAMPLING.items()
    }
    settings["top_k"] = max(settings["top_k"], 0)
    return Sampling(
        **settings,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        logit_bias=tuple((int(token), bias) for token, bias in body.logit_bias.items()),
        seed=seed,
    )
