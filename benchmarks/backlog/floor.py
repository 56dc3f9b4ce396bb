"""A roofline lower bound (the floor) on a workload's time without speculative decoding.

The floor is the longer of two times: all arithmetic at the peak rate, and all memory reads at the
full bandwidth.
"""

from dataclasses import dataclass, replace
from itertools import pairwise, takewhile
from operator import eq

from benchmarks.backlog.rates import Rates
from gpu_worker.engine.fit import weight_bytes
from gpu_worker.engine.models.decoder import Decoder
from gpu_worker.engine.request import Request


@dataclass(frozen=True)
class Work:
    matmul_operations: int
    attention_operations: int
    bytes_read: int

    def floor(self, rates: Rates) -> float:
        arithmetic = self.matmul_operations / rates.matmul_operations
        arithmetic += self.attention_operations / rates.attention_operations
        return max(arithmetic, self.bytes_read / rates.bytes_read)


def count_work(requests: list[Request], model: Decoder) -> Work:
    """Count the minimum arithmetic and memory reads that the requests need.

    This assumes that each answer reaches `max_tokens`, and that a shared prefix is computed once.
    """
    spec, backend = model.spec, model.backend
    rows = attended = cached_read = 0
    requests = sorted(requests, key=lambda request: request.prompt)
    for previous, request in pairwise([Request("", [], 0), *requests]):
        shared = sum(takewhile(bool, map(eq, previous.prompt, request.prompt)))
        prompt = len(request.prompt)
        end = prompt + request.max_tokens - 1  # The answer's last token is not fed to the model.
        rows += end - shared
        attended += sum(range(shared + 1, end + 1))
        cached_read += sum(range(prompt - shared + 1, end - shared + 1))

    answers = [request.max_tokens for request in requests]
    head = spec.vocab_size * spec.hidden_size
    layers = spec.num_parameters - head * (1 if spec.tied_embeddings else 2)
    # An embedding that is not also the output head is only looked up.
    weights = weight_bytes(
        replace(spec, tied_embeddings=True), model.quantize, backend.dtype.itemsize
    )
    return Work(
        matmul_operations=2 * (rows * layers + sum(answers) * head),
        attention_operations=4 * attended * spec.num_layers * spec.num_heads * spec.head_dim,
        bytes_read=max(answers) * weights
        + cached_read * spec.kv_values_per_token * backend.kv_dtype.itemsize,
    )
