"""One step's tokens as tensors. Sequences lie end to end, with no padding."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from gpu_worker.engine.sequence import Chunk


@dataclass(frozen=True, slots=True)
class Batch:
    """All tensors are int32."""

    token_ids: Tensor  # [rows]
    query_starts: Tensor  # [sequences + 1]: the first row of each sequence, then the row count
    context_lengths: Tensor  # [sequences], counting this step's tokens
    page_tables: Tensor  # [sequences, most pages], padded with 0
    sampled_rows: Tensor  # the rows whose logits are wanted

    @classmethod
    def of(cls, chunks: list[Chunk]) -> Self:
        token_ids: list[int] = []
        query_starts, sampled_rows = [0], []
        page_tables = np.zeros((len(chunks), max(len(c.sequence.pages) for c in chunks)), np.int32)
        for table, chunk in zip(page_tables, chunks, strict=True):
            table[: len(chunk.sequence.pages)] = chunk.sequence.pages
            token_ids += chunk.sequence.tokens[chunk.start : chunk.end]
            query_starts.append(len(token_ids))
            if chunk.samples:
                sampled_rows.append(len(token_ids) - 1)
        context_lengths = [chunk.end for chunk in chunks]
        fields = (token_ids, query_starts, context_lengths, page_tables, sampled_rows)
        return cls(*(torch.from_numpy(np.asarray(values, np.int32)) for values in fields))
