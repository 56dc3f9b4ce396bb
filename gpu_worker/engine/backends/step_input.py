"""The input of one step (forward pass), as tensors. Sequences are concatenated, not padded."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from gpu_worker.engine.core.sequence import Chunk
from gpu_worker.engine.hardware.transfer import upload


@dataclass(frozen=True, slots=True)
class StepInput:
    """The tokens and attention metadata of one step. Each token is a row. All tensors are int32."""

    token_ids: Tensor  # The shape is [rows].
    # This holds the first row of each sequence, followed by the total number of rows.
    query_starts: Tensor
    # This holds the length of each sequence, including this step's tokens.
    context_lengths: Tensor
    # This holds each sequence's KV page numbers, padded to a common length.
    page_tables: Tensor
    # Logits are computed only for these rows.
    sampled_rows: Tensor
    # Each sequence's number of rows is kept on the host, so reading it never waits for the device.
    query_lengths: Sequence[int]

    @classmethod
    def of(cls, chunks: list[Chunk], device: torch.device) -> Self:
        """Build the input for a step's chunks.

        A token that the previous step is still sampling is left as 0, for the caller to fill in.
        """
        token_ids: list[int] = []
        sampled_rows: list[int] = []
        page_tables = np.zeros((len(chunks), max(len(c.sequence.pages) for c in chunks)), np.int32)
        for table, chunk in zip(page_tables, chunks, strict=True):
            table[: len(chunk.sequence.pages)] = chunk.sequence.pages
            sampled_rows += (len(token_ids) + position - chunk.start for position in chunk.scored)
            token_ids += chunk.sequence.tokens[chunk.start : chunk.end]
            token_ids += (0,) if chunk.ends_pending else chunk.speculative_tokens
            sampled_rows += range(len(token_ids) - chunk.num_samples, len(token_ids))
        query_lengths = [chunk.size for chunk in chunks]

        def tensor(values: ArrayLike) -> Tensor:
            return upload(np.asarray(values, np.int32), device)

        return cls(
            token_ids=tensor(token_ids),
            query_starts=tensor([0, *accumulate(query_lengths)]),
            context_lengths=tensor([chunk.end for chunk in chunks]),
            page_tables=tensor(page_tables),
            sampled_rows=tensor(sampled_rows),
            query_lengths=query_lengths,
        )

    @property
    def num_decodes(self) -> int:
        """Count the leading sequences that have one row each. The scheduler puts decodes first."""
        lengths = self.query_lengths
        return next((index for index, length in enumerate(lengths) if length > 1), len(lengths))
