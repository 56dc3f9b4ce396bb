"""The tokens sampled from a step's logits, with logprobs for the requests that ask for them.

On a GPU the work is queued, and the host does not wait for a result until it reads that result.
"""

from collections import defaultdict, deque
from collections.abc import Iterator

from torch import Tensor

from gpu_worker.engine.core.sequence import Chunk, Sequence, sequences_to_sample
from gpu_worker.engine.executor.model_runner import ModelRunner
from gpu_worker.engine.hardware.transfer import Download, indices
from gpu_worker.engine.request import Logprobs, Output

# JSON has no infinity, so a zero probability is reported with this value, as OpenAI does.
MIN_LOGPROB = -9999.0


class SamplerOutput:
    def __init__(self, runner: ModelRunner, logits: Tensor, chunks: list[Chunk]) -> None:
        self.chunks, self.sequences = chunks, sequences_to_sample(chunks)
        self._prompt_logprobs = self._answer_logprobs = None
        if scored := [(c.sequence, n + 1) for c in chunks if c.scored for n in c.scored]:
            prompt_logits, logits = _split_logits(logits, chunks)
            tokens = indices((sequence.tokens[position] for sequence, position in scored), logits)
            self._prompt_logprobs = PendingLogprobs(
                prompt_logits, tokens, [sequence for sequence, _ in scored]
            )
        owners = self.sequences
        logprob_rows = [row for row, s in enumerate(owners) if s.request.top_logprobs is not None]
        if logprob_rows:
            unprocessed = logits[rows := indices(logprob_rows, logits)]
        self.tokens = runner.sampler.sample(logits, self.sequences)
        self._download = Download(self.tokens)
        if logprob_rows:
            self._answer_logprobs = PendingLogprobs(
                unprocessed, self.tokens[rows], [owners[r] for r in logprob_rows]
            )

    def read_tokens(self) -> list[int]:
        return self._download.wait()

    def with_logprobs(self, outputs: list[Output]) -> list[Output]:
        """Attach logprobs to the outputs of the requests that asked for them.

        With speculative tokens, a sequence has several rows of logits, which pair with its outputs
        in order. Rows that follow a rejected speculative token have no output, and are ignored.
        A prompt's logprobs, if requested, go with its sequence's first output.
        """
        if not (self._prompt_logprobs or self._answer_logprobs):
            return outputs
        for sequence, logprobs in self._prompt_logprobs or ():
            sequence.prompt_logprobs.append(logprobs)
        unreported: dict[str, deque[tuple[Logprobs, ...]]] = defaultdict(deque)
        for sequence, logprobs in self._answer_logprobs or ():
            unreported[sequence.request.id].append((*sequence.prompt_logprobs, logprobs))
            sequence.prompt_logprobs.clear()
        return [
            output._replace(logprobs=own.popleft())
            if (own := unreported.get(output.request_id))
            else output
            for output in outputs
        ]


class PendingLogprobs:
    """The logprobs of one token per row of logits, while they are being copied to the host."""

    def __init__(self, logits: Tensor, tokens: Tensor, owners: list[Sequence]) -> None:
        self._owners = owners
        logprobs = logits.log_softmax(-1)
        own = logprobs.gather(1, tokens.unsqueeze(1)).squeeze(1)
        most = max(sequence.request.top_logprobs or 0 for sequence in owners)
        top, top_tokens = logprobs.topk(min(most, logits.shape[1]))
        wanted = [sequence.request.logprob_tokens for sequence in owners]
        cells = (row * logits.shape[1] + token for row, each in enumerate(wanted) for token in each)
        picked = logprobs.view(-1)[indices(cells, logits)]
        finite = (each.nan_to_num(MIN_LOGPROB, neginf=MIN_LOGPROB) for each in (picked, own, top))
        self._downloads = [Download(tensor) for tensor in (*finite, top_tokens)]

    def __iter__(self) -> Iterator[tuple[Sequence, Logprobs]]:
        picked, *columns = (iter(download.wait()) for download in self._downloads)
        for sequence, own, top, top_tokens in zip(self._owners, *columns, strict=True):
            request = sequence.request
            pairs = list(zip(top_tokens, top, strict=True))[: request.top_logprobs]
            pairs += [(token, next(picked)) for token in request.logprob_tokens]
            yield sequence, Logprobs(own, pairs)


def _split_logits(logits: Tensor, chunks: list[Chunk]) -> tuple[Tensor, Tensor]:
    """Split the logits into the rows for prompt logprobs and the rows to sample from."""
    scores = [flag for c in chunks for flag in [True] * len(c.scored) + [False] * c.num_samples]
    scoring = indices((row for row, flag in enumerate(scores) if flag), logits)
    others = indices((row for row, flag in enumerate(scores) if not flag), logits)
    return logits[scoring], logits[others]
