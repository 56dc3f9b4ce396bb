"""Logit biases, `min_tokens` and grammar masks. Each changes the logits in place."""

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.engine.core.sequence import Sequence
from gpu_worker.engine.hardware.transfer import column, indices, upload

# For each possible byte of a grammar's bitmask, this table holds the bias of the byte's eight
# tokens: 0 for an allowed token and -inf for a forbidden one.
_BIASES_OF_BYTES = np.array(
    [[0 if byte >> bit & 1 else -np.inf for bit in range(8)] for byte in range(256)], np.float32
)


def needs_processors(sequence: Sequence) -> bool:
    request = sequence.request
    return bool(request.sampling.logit_bias or request.min_tokens or sequence.constraint)


def process(logits: Tensor, sequences: dict[int, Sequence]) -> None:
    """Apply every processor to the given rows of logits."""
    for processor in (_add_biases, _forbid_early_end, _mask_by_grammar):
        processor(logits, sequences)


def _add_biases(logits: Tensor, sequences: dict[int, Sequence]) -> None:
    biases = {
        row: dict(bias)
        for row, sequence in sequences.items()
        if (bias := sequence.request.sampling.logit_bias)
        and sequence.request.answer_start is not None
    }
    if biases:
        index, amounts = _index_and_values(biases, logits)
        logits[index] += amounts


def _forbid_early_end(logits: Tensor, sequences: dict[int, Sequence]) -> None:
    """Forbid the tokens that would end an answer that is still shorter than its `min_tokens`."""
    forbidden = {
        row: dict.fromkeys(endings, -np.inf)
        for row, sequence in sequences.items()
        if (request := sequence.request).min_tokens
        and request.answer_start is not None
        and len(sequence.answer) < request.min_tokens
        and (
            endings := [t for t in request.end_tokens | request.stop_tokens if t < logits.shape[1]]
        )
    }
    if forbidden:
        index, amounts = _index_and_values(forbidden, logits)
        logits[index] = amounts


def _mask_by_grammar(logits: Tensor, sequences: dict[int, Sequence]) -> None:
    masks = {
        row: mask
        for row, sequence in sequences.items()
        if sequence.constraint and (mask := sequence.constraint.allowed_after(sequence.answer))
    }
    if masks:
        bits = np.frombuffer(b"".join(masks.values()), np.uint8).reshape(len(masks), -1)
        by_byte = upload(_BIASES_OF_BYTES, logits.device)
        biases = F.embedding(upload(bits.astype(np.int32), logits.device), by_byte).flatten(1)
        logits.index_add_(0, indices(masks, logits), biases[:, : logits.shape[1]])


def _index_and_values(
    by_row: dict[int, dict[int, float]], logits: Tensor
) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """Flatten `{row: {token: value}}` into an index into the logits and a tensor of the values."""
    rows = upload(np.repeat(list(by_row), [len(row) for row in by_row.values()]), logits.device)
    tokens = indices((token for row in by_row.values() for token in row), logits)
    values = column((value for row in by_row.values() for value in row.values()), logits)
    return (rows, tokens), values.squeeze(-1)
