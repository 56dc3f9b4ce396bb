"""One step of continuous batching: schedule, guess, compute, sample."""

import torch

from gpu_worker.engine.batch import Batch
from gpu_worker.engine.errors import RequestError
from gpu_worker.engine.request import Output, Request
from gpu_worker.engine.runner import Runner
from gpu_worker.engine.scheduler import Scheduler
from gpu_worker.engine.sequence import sampling
from gpu_worker.engine.speculation.speculator import Speculator


class Engine:
    def __init__(
        self, runner: Runner, scheduler: Scheduler, speculator: Speculator | None = None
    ) -> None:
        self.model = runner.model
        self.runner = runner
        self.scheduler = scheduler
        self.speculator = speculator

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work

    def add(self, request: Request) -> None:
        """Raises RequestError if the request can never run."""
        if max(request.prompt, default=0) >= self.model.spec.vocab_size:
            raise RequestError("invalid_prompt", "The prompt has a token that the model lacks.")
        self.scheduler.add(request)

    def abort(self, request_id: str) -> None:
        self.scheduler.remove(request_id)

    @torch.inference_mode()
    def step(self) -> list[Output]:
        if not (chunks := self.scheduler.schedule()):
            return []
        if self.speculator:
            chunks = self.speculator.extend(chunks)
        logits = self.runner.forward(Batch.of(chunks, self.model.backend.device))
        return self.scheduler.update(chunks, self.runner.sample(logits, sampling(chunks)).tolist())

    def describe(self) -> str:
        pool, backend = self.scheduler.pool, self.model.backend
        tokens = pool.num_pages * pool.page_size
        mebibytes = tokens * self.model.spec.kv_values_per_token * backend.dtype.itemsize / 2**20
        guessers = self.speculator.guessers if self.speculator else []
        facts = [
            backend.describe(),
            f"dtype {backend.dtype}",
            *([f"weights {backend.weight_dtype}"] if backend.weight_dtype != backend.dtype else []),
            f"KV cache {mebibytes:,.0f} MiB ({tokens:,} tokens)",
            f"context {self.scheduler.max_context:,}",
            *(["CUDA graphs"] if self.runner.graphs else []),
            *(f"guesses by {guesser.name}" for guesser in guessers),
        ]
        return ", ".join(facts).replace("torch.", "")
