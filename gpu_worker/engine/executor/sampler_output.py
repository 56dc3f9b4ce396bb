"""What is made of a step's logits: tokens, and log probabilities for those who ask.

All of it is queued on the device, and read back only when it is needed.
"""

from collections import defaultdict, deque
from collections.abc import Iterator

from torch import Tensor

from gpu_worker.engine.core.sequence import Chunk, Sequence, sampling
from gpu_worker.engine.executor.model_runner import ModelRunner
from gpu_worker.engine.hardware.transfer import Download, indices
from gpu_worker.engine.request import Logprobs, Output

IMPOSSIBLE = -9999.0  # as OpenAI writes it, since JSON has no infinity


class SamplerOutput:
    def __init__(self, runner: ModelRunner, logits: Tensor, chunks: list[Chunk]) -> None:
        self.chunks, self.sequences = chunks, sampling(chunks)
        self._of_prompts = self._of_answers = None
        if scored := [(c.sequence, position + 1) for c in chunks for position in c.scored]:
            prompt_logits, logits = _split(logits, chunks)
            tokens = indices((sequence.tokens[position] for sequence, position in scored), logits)
            self._of_prompts = PendingLogprobs(
                prompt_logits, tokens, [sequence for sequence, _ in scored]
            )
        owners = [chunk.sequence for chunk in chunks for _ in range(chunk.num_samples)]
        asking = [row for row, s in enumerate(owners) if s.request.top_logprobs is not None]
        if asking:
            unprocessed = logits[rows := indices(asking, logits)]
        self.tokens = runner.sample(logits, self.sequences)
        self._download = Download(self.tokens)
        if asking:
            self._of_answers = PendingLogprobs(
                unprocessed, self.tokens[rows], [owners[r] for r in asking]
            )

    def read_tokens(self) -> list[int]:
        return self._download.wait()

    def with_logprobs(self, outputs: list[Output]) -> list[Output]:
        """A sequence's outputs belong to its first rows. Those after a wrong guess are left."""
        for sequence, logprobs in self._of_prompts or ():
            sequence.prompt_logprobs.append(logprobs)
        unreported: dict[str, deque[tuple[Logprobs, ...]]] = defaultdict(deque)
        for sequence, logprobs in self._of_answers or ():
            unreported[sequence.request.id].append((*sequence.prompt_logprobs, logprobs))
            sequence.prompt_logprobs.clear()
        return [
            output._replace(logprobs=own.popleft())
            if (own := unreported.get(output.request_id))
            else output
            for output in outputs
        ]


class PendingLogprobs:
    """Of one token in each row."""

    def __init__(self, logits: Tensor, tokens: Tensor, owners: list[Sequence]) -> None:
        self._owners = owners
        logprobs = logits.log_softmax(-1)
        own = logprobs.gather(1, tokens.unsqueeze(1)).squeeze(1)
        most = max(sequence.request.top_logprobs or 0 for sequence in owners)
        top, top_tokens = logprobs.topk(min(most, logits.shape[1]))
        finite = (values.nan_to_num(IMPOSSIBLE, neginf=IMPOSSIBLE) for values in (own, top))
        self._downloads = [Download(tensor) for tensor in (*finite, top_tokens)]

    def __iter__(self) -> Iterator[tuple[Sequence, Logprobs]]:
        rows = zip(self._owners, *(download.wait() for download in self._downloads), strict=True)
        for sequence, own, top, top_tokens in rows:
            pairs = list(zip(top_tokens, top, strict=True))
            yield sequence, Logprobs(own, pairs[: sequence.request.top_logprobs])


def _split(logits: Tensor, chunks: list[Chunk]) -> tuple[Tensor, Tensor]:
    """Into the rows that score a prompt, and those that sample."""
    scores = [flag for c in chunks for flag in [True] * len(c.scored) + [False] * c.num_samples]
    scoring = indices((row for row, flag in enumerate(scores) if flag), logits)
    others = indices((row for row, flag in enumerate(scores) if not flag), logits)
    return logits[scoring], logits[others]
