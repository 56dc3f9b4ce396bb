"""The answer to a job that generates text.

Each choice is one engine request. The choices of a prompt can share that prompt's KV cache pages.
With `choice_probabilities`, a choice's options are scored before its answer begins.
"""

import random
import time
from typing import Any

from gpu_worker.engine.errors import RequestError
from gpu_worker.engine.request import Output, Request, Sampling
from gpu_worker.text.answer import Answer
from gpu_worker.text.choice import Choice, Prompt
from gpu_worker.text.endpoints import ENDPOINTS, MAX_RESULT_TOKENS
from gpu_worker.text.loaded_model import LoadedModel
from gpu_worker.text.option_scoring import OptionScoring, OptionTree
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


class Generation(Answer):
    def __init__(self, claim: Claim, body: GenerationBody, model: LoadedModel) -> None:
        super().__init__(claim)
        self._body, self._model, self._claimed_at = body, model, time.monotonic()
        self._endpoint = ENDPOINTS[claim.endpoint](claim, body, model)
        self._input = self._endpoint.build_input()
        # An answer resumes only with the same weights and images. A fetched image may have changed.
        digests = (image.digest.hex() for prompt in self._input.prompts for image in prompt.images)
        self._fingerprint = " ".join([model.fingerprint, *digests])
        self._choice_cap = self._max_choice_tokens()
        self._check_min_tokens()
        if body.num_top_logprobs is not None:
            model.tokenizer.prepare_bytes()
        self._num_deltas, self._num_saved_tokens = claim.num_deltas, 0
        self._changed_choices: dict[int, Choice] = {}
        self._option_tree = self._build_option_tree() if body.choice_probabilities else None
        self._scorings: dict[int, OptionScoring] = {}
        if not (claim.checkpoint and self._resume(claim.checkpoint)):
            if claim.num_deltas:
                raise RequestError(
                    STREAM_INTERRUPTED,
                    "The worker that streamed the start of the answer has gone, and the one that "
                    "took over has other weights or a shorter context. Send the request again.",
                )
            seed = random.getrandbits(63) if body.seed is None else body.seed
            self._resume(Checkpoint(self._fingerprint, seed, []))
        self.requests += [request for c in self._choices for request in self._next_requests(c)]

    def add_output(self, output: Output) -> int:
        choice = self._choices[index := self.unfinished[output.request_id]]
        is_first = choice.cached_tokens is None and index % self._body.num_choices == 0
        if index in self._scorings:
            self._add_scores(choice, output)
        else:
            self._add_token(choice, output)
            reasoning = choice.reasoning
            if reasoning and (reasoning.needs_restart or output.finish_reason):
                reasoning.needs_restart = False
                self._restart(choice, output.request_id)
            if choice.finish_reason:
                del self.unfinished[output.request_id]
        return 1 + is_first * len(choice.prompt.tokens)

    def take_checkpoint(self) -> Checkpoint | None:
        if self._num_saved_tokens == self.num_new_tokens:
            return None
        self._num_saved_tokens = self.num_new_tokens
        # A streamed job's tokens are saved with its deltas, so the checkpoint omits them.
        progress = [] if self._body.stream else [choice.progress() for choice in self._choices]
        return Checkpoint(self._fingerprint, self._seed, progress)

    def take_deltas(self) -> list[Delta]:
        deltas = []
        while self._body.stream and self._changed_choices:
            if unsent := self._changed_choices.pop(next(iter(self._changed_choices))).take_unsent():
                span, progress = unsent
                self._num_deltas += 1
                checkpoint = Checkpoint(self._fingerprint, self._seed, [progress])
                deltas.append(Delta(self._num_deltas, self._endpoint.delta(span), checkpoint))
        return deltas

    def response(self) -> Json:
        first_choices = self._choices[:: self._body.num_choices]
        usage = Usage(
            prompt=sum(len(choice.prompt.tokens) for choice in first_choices),
            cached=sum(choice.cached_tokens or 0 for choice in first_choices),
            answer=sum(choice.num_used_tokens for choice in self._choices),
            reasoning=sum(choice.num_reasoning_tokens for choice in self._choices),
        )
        return self._endpoint.response([choice.whole() for choice in self._choices], usage)

    def _add_token(self, choice: Choice, output: Output) -> None:
        choice.add_output(output)
        self._changed_choices[choice.index] = choice
        self.num_new_tokens += 1
        if self.num_new_tokens == 1 or choice.finish_reason:
            self._record_token_times()
        if choice.finish_reason == "stop" and self._input.output.grammar:
            span = choice.whole()
            self._input.output.check(span.text, span.calls)

    def _restart(self, choice: Choice, request_id: str) -> None:
        """Replace a choice's engine request with one that continues after its reasoning."""
        if not choice.finish_reason and self._tokens_left(choice) <= 0:
            choice.finish_reason = "length"
            self._record_token_times()
        if not choice.finish_reason:
            del self.unfinished[request_id]
            self.restarts += self._next_requests(choice)

    def _next_requests(self, choice: Choice) -> list[Request]:
        # No checkpoint holds probabilities, so they are found again even for a finished choice.
        if self._option_tree and choice.probabilities is None and not choice.is_reasoning:
            self._scorings[choice.index] = OptionScoring(self._option_tree)
            return [self._scoring_request(choice)]
        return [] if choice.finish_reason else [self._request_for(choice)]

    def _scoring_request(self, choice: Choice) -> Request:
        context = choice.prompt.tokens + choice.reasoning_tokens
        path = (scoring := self._scorings[choice.index]).next_path
        return self._new_request(
            choice.index,
            context + path.tokens,
            max_tokens=1,
            top_logprobs=0,
            logprob_tokens=path.branch_tokens,
            scores_prompt=True,
            scored_from=len(context) + path.forks[0].depth - 1,
            shared_length=len(context),
            images=choice.prompt.images,
            has_successor=scoring.num_paths_left > 1,
        )

    def _add_scores(self, choice: Choice, output: Output) -> None:
        del self.unfinished[output.request_id]
        if choice.cached_tokens is None:
            choice.cached_tokens = min(output.cached_tokens, len(choice.prompt.tokens))
        (scoring := self._scorings[choice.index]).add(output.logprobs)
        if scoring.num_paths_left:
            self.restarts.append(self._scoring_request(choice))
            return
        del self._scorings[choice.index]
        choice.probabilities = scoring.probabilities
        if self._takes_likeliest_option and not (choice.tokens or choice.finish_reason):
            self._write_option(choice, scoring.likeliest_tokens)
        self.restarts += self._next_requests(choice)

    @property
    def _takes_likeliest_option(self) -> bool:
        body = self._body
        is_greedy = _sampling(body, self._model.defaults, seed=0).is_greedy
        return is_greedy and not body.logit_bias and body.num_top_logprobs is None

    def _write_option(self, choice: Choice, tokens: list[int]) -> None:
        """Add an option's tokens as if the engine had generated them."""
        for token in tokens:
            if not choice.finish_reason:
                is_last = self._tokens_left(choice) == 1
                self._add_token(choice, Output("", token, "length" if is_last else None, 0))
        if not choice.finish_reason:
            self._add_token(choice, Output("", min(self._model.tokenizer.end_tokens), "stop", 0))

    def _build_option_tree(self) -> OptionTree:
        options, choices = self._input.output.options, self._body.num_choices
        if sum(map(len, options)) * choices * len(self._input.prompts) > MAX_RESULT_TOKENS:
            message = "Each choice would list all the options. Ask for fewer choices or options."
            raise RequestError("result_too_large", message)
        return self._model.option_tree(tuple(options))

    def _check_min_tokens(self) -> None:
        if not (least := self._body.min_tokens):
            return
        if self._input.output.grammar:
            message = "min_tokens cannot be given with an output format or enforced tools."
            raise RequestError("invalid_value", message)
        if least > (most := min(self._max_tokens(prompt) for prompt in self._input.prompts)) > 0:
            message = f"min_tokens is {least}, and the answer may have only {most} tokens."
            raise RequestError("invalid_value", message)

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
        if saved.weights != self._fingerprint:
            return False
        counts = [progress.num_reasoning_tokens for progress in saved.progress]
        if not any(prompt.reasoning for prompt in self._input.prompts):
            if any(counts):
                return False
        elif None in counts and not self._body.stream:
            # An older release wrote the reasoning into the answer, or put a grammar on it.
            return False
        prompts = [prompt for prompt in self._input.prompts for _ in range(self._body.num_choices)]
        self._seed = saved.seed
        self._choices = [
            Choice(index, prompt, self._body, self._model.tokenizer, self._input.tool_parser)
            for index, prompt in enumerate(prompts)
        ]
        for progress in saved.progress:
            self._choices[progress.choice].replay(progress)
        return all(c.finish_reason or self._tokens_left(c) > 0 for c in self._choices)

    def _max_choice_tokens(self) -> int:
        """Return the most tokens that each choice may have if the result is to fit its size limit.

        Raise RequestError if no token fits, or if the body's token limit is still larger than that
        after being capped at the model's maximum length.
        """
        body, prompts = self._body, self._input.prompts
        max_result_tokens = self._endpoint.max_result_tokens
        echoed = sum(len(prompt.tokens) for prompt in prompts if prompt.echo is not None)
        longest = (max_result_tokens // body.num_choices - echoed) // len(prompts)
        if longest < min(body.token_limit or 1, self._model.max_length):
            raise RequestError(
                "result_too_large",
                f"Such a result holds {max_result_tokens:,} tokens, over all its choices. "
                "Ask for fewer tokens, choices or logprobs.",
            )
        return longest

    def _max_tokens(self, prompt: Prompt) -> int:
        return min(self._endpoint.max_tokens_after(prompt.tokens), self._choice_cap)

    def _tokens_left(self, choice: Choice) -> int:
        length = len(choice.prompt.tokens) + len(choice.reasoning_tokens) + len(choice.tokens)
        allowed = self._max_tokens(choice.prompt) - choice.num_used_tokens
        return min(allowed, self._model.max_length - length)

    def _request_for(self, choice: Choice) -> Request:
        body, output = self._body, self._input.output
        grammar = output.grammar if choice.is_reasoning else output.grammar_for(choice.callee)
        ends = frozenset() if body.ignore_eos and not grammar else self._model.tokenizer.end_tokens
        seed = self._seed + choice.index * CHOICE_SEED_STRIDE
        generated = choice.reasoning_tokens + choice.tokens
        return self._new_request(
            choice.index,
            choice.prompt.tokens,
            len(generated) + self._tokens_left(choice),
            sampling=_sampling(body, self._model.defaults, seed),
            end_tokens=ends,
            generated=generated,
            images=choice.prompt.images,
            grammar=grammar,
            answer_start=None if choice.is_reasoning else len(choice.reasoning_tokens),
            min_tokens=body.min_tokens,
            stop_tokens=choice.stop_tokens,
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
