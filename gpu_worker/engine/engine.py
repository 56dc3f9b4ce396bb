"""The generation engine, which does continuous batching one step at a time.

Each step schedules sequences, adds any speculative tokens, runs the model and samples.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

import torch

from gpu_worker.engine.backends.base import describe
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.core.scheduler import Scheduler
from gpu_worker.engine.core.sequence import Chunk, Sequence
from gpu_worker.engine.errors import (
    RequestError,
    as_request_error,
    images_not_supported,
    require_known_tokens,
)
from gpu_worker.engine.executor.images import VisionTower, with_images
from gpu_worker.engine.executor.model_runner import ModelRunner
from gpu_worker.engine.executor.sampler_output import SamplerOutput
from gpu_worker.engine.grammars.compiler import GrammarCompiler
from gpu_worker.engine.grammars.constraint import Constraint
from gpu_worker.engine.image_queue import ImageQueue
from gpu_worker.engine.request import Activity, EngineCapacity, Output, Request, Sampling
from gpu_worker.engine.speculation.speculator import Speculator

WARM_UP_TOKENS = 16


class Engine:
    def __init__(
        self,
        runner: ModelRunner,
        scheduler: Scheduler,
        speculator: Speculator | None = None,
        grammars: GrammarCompiler | None = None,
        tower: VisionTower | None = None,
    ) -> None:
        self.model = runner.model
        self.runner = runner
        self.scheduler = scheduler
        self.speculator = speculator
        self.grammars = grammars or GrammarCompiler(None, self.model.spec.vocab_size)
        self.images = ImageQueue(tower, scheduler) if tower else None
        self._failures: dict[str, RequestError] = {}

    @property
    def capacity(self) -> EngineCapacity:
        scheduler, states = self.scheduler, self.scheduler.allocator.states
        slots = min(scheduler.limits.sequences, states.pool.num_pages if states else math.inf)
        image_tokens = self.images.tower.tokens if self.images else None
        return EngineCapacity(
            scheduler.max_context, scheduler.max_length, int(slots), image_tokens=image_tokens
        )

    @property
    def has_work(self) -> bool:
        has_images = self.images is not None and self.images.has_waiting
        return self.scheduler.has_work or self.grammars.has_waiting or has_images

    @property
    def should_wait_for_more(self) -> bool:
        return self.scheduler.should_wait_for_more

    @property
    def activity(self) -> Activity:
        scheduler = self.scheduler
        return Activity(
            running=Counter([sequence.priority for sequence in scheduler.running]),
            sequences=len(scheduler.last_step.chunks),
            tokens=scheduler.token_budget.spent.total(),
            preemptions=scheduler.last_step.preemptions,
            kv_use=1 - scheduler.pool.num_free / scheduler.pool.num_pages,
        )

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Run one prefill and one decode, to pay for first-call compilation before jobs arrive."""
        length = min(WARM_UP_TOKENS, self.scheduler.max_length, self.model.backend.page_size)
        sampling = Sampling(temperature=1, top_p=0.9, repetition_penalty=1.1)
        for tokens in ([0] * length, [0]):
            logits = self.runner.prefill_alone(tokens, [len(tokens) - 1])
            sequence = Sequence(Request("", tokens, 1, sampling), 0, len(tokens) + 1, tokens)
            self.runner.sampler.sample(logits, [sequence]).tolist()

    def add(self, request: Request) -> None:
        """Queue a request, or raise RequestError for a fault that can be seen at once.

        Faults found later, such as a grammar that fails to compile, come from `take_failures`.
        """
        vocab_size = self.model.spec.vocab_size
        require_known_tokens(request.prompt, vocab_size)
        require_known_tokens(dict(request.sampling.logit_bias), vocab_size, "logit_bias")
        require_known_tokens(request.stop_tokens, vocab_size, "stop_token_ids")
        require_known_tokens(request.logprob_tokens, vocab_size, "choice")
        if request.grammar:
            self.grammars.compile(request)
        else:
            self._enqueue(request, None)

    def abort(self, request_id: str) -> None:
        self.grammars.forget(request_id)
        if self.images:
            self.images.forget(request_id)
        self.scheduler.remove(request_id)

    def take_failures(self) -> dict[str, RequestError]:
        """Return and clear the errors of requests that failed after `add` accepted them.

        The caller must discard any outputs that the last step returned for these requests.
        """
        failures, self._failures = self._failures, {}
        return failures

    @torch.inference_mode()
    def step(self) -> list[Output]:
        self._admit_prepared()
        if not (chunks := self.scheduler.schedule()):
            return []
        if self.speculator:
            chunks = self.speculator.add_speculative_tokens(chunks)
        logits = self.runner.forward(self._build_step(chunks, {}))
        return self._collect(SamplerOutput(self.runner, logits, chunks))

    def _build_step(self, chunks: list[Chunk], in_flight: Mapping[Sequence, int]) -> StepInput:
        step = self.runner.builder.build(chunks, in_flight, self.scheduler.allocator.states)
        return with_images(step, chunks) if self.images else step

    def _enqueue(self, request: Request, constraint: Constraint | None) -> None:
        if not request.images:
            self.scheduler.add(request, constraint)
        elif self.images:
            self.images.add(request, constraint)
        else:
            raise images_not_supported()

    def _admit_prepared(self) -> None:
        """Schedule the requests whose grammars have compiled, and those whose images are due."""
        for request in self.grammars.compiled(wait=not self.scheduler.has_work):
            try:
                constraint = self.grammars.constraint_for(request)
                self._enqueue(request, None if request.answer_start is None else constraint)
            except Exception as error:
                self._fail(request.id, error)
        for request_id, failure in self.images.feed_scheduler() if self.images else ():
            self._fail(request_id, failure)

    def _collect(self, sampled: SamplerOutput) -> list[Output]:
        outputs = self.scheduler.update(sampled.chunks, sampled.read_tokens())
        outputs = sampled.with_logprobs(outputs)
        for chunk in sampled.chunks:
            if chunk.samples and (constraint := chunk.sequence.constraint):
                try:
                    outputs += self._enforce_grammar(chunk.sequence, constraint)
                except Exception as error:
                    self._fail(chunk.sequence.request.id, error)
        return outputs

    def _enforce_grammar(self, sequence: Sequence, constraint: Constraint) -> Iterator[Output]:
        """Check the answer against its grammar, and append any tokens that the grammar forces."""
        # A forced token has no logprob, so no tokens are forced if the request wants logprobs.
        wants_logprobs = sequence.request.top_logprobs is not None
        constraint.check(answer := sequence.answer)
        forced = [] if wants_logprobs else constraint.forced_after(answer)
        if error := constraint.error:
            self._fail(sequence.request.id, error)
        else:
            yield from self.scheduler.append_forced(sequence, forced)

    def _fail(self, request_id: str, error: Exception) -> None:
        self._failures[request_id] = as_request_error(request_id, error)
        self.scheduler.remove(request_id)

    def describe(self) -> str:
        model, pool, layout = self.model, self.scheduler.pool, self.runner.layout
        tokens, ranks = pool.num_pages // len(layout.windows) * pool.page_size, model.shard.ranks
        states = self.scheduler.allocator.states
        num_states = states.pool.num_pages if states else 0
        size = pool.num_pages * model.page_bytes + num_states * model.state_bytes
        held = f"{tokens:,} tokens" + (f" and {num_states} recurrent states" if states else "")
        proposers = self.speculator.proposers if self.speculator else []
        facts = [
            describe(model.backend, model.spec.quantization, model.quantize),
            *([f"tensor parallel over {ranks} ranks"] if ranks > 1 else []),
            f"KV cache {size / 2**20:,.0f} MiB ({held})",
            f"context {self.scheduler.max_context:,}",
            *(["CUDA graphs"] if self.runner.graphs else []),
            *(f"speculative decoding by {proposer.name}" for proposer in proposers),
            *(["images"] if self.images else []),
            f"run by {model.implementation}",
        ]
        return ", ".join(facts)
