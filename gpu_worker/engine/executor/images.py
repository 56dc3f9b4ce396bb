"""Images as a vision tower has encoded them, and their part in a step's input."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from gpu_worker.engine.backends.step_input import ImageRows, Int32s, StepInput
from gpu_worker.engine.core.sequence import Chunk
from gpu_worker.engine.request import ImageTokens


@dataclass(frozen=True)
class EncodedImage:
    """Positions here count from the image's first placeholder token. Its span ends at its last."""

    placeholders: Int32s
    features: Tensor  # These are for the placeholders, and are shaped as in `ImageRows`.
    # A model with multimodal RoPE places an image on a grid. This has the position on each axis of
    # every token in the span, and then of the token that follows it.
    grid: Int32s | None
    whole_spans: list[range]

    @property
    def length(self) -> int:
        return int(self.placeholders[-1]) + 1


class VisionTower(Protocol):
    tokens: ImageTokens
    # This is called now and then, since one image can take longer than an engine may be silent.
    on_progress: Callable[[], None]

    def text_for(self, size: tuple[int, int]) -> str:
        """Return the text that stands for an image of this size. Any thread may call this."""

    def encode(self, file: bytes, name: str) -> EncodedImage: ...


def with_images(step: StepInput, chunks: list[Chunk]) -> StepInput:
    """Add what the images of the step's sequences change: features, masks and RoPE's positions."""
    rows, features, grids = list[Int32s](), list[Tensor](), None
    lookahead = np.zeros(len(step.token_ids), np.int32)
    for chunk, first_row in zip(chunks, step.query_starts.tolist(), strict=False):
        sequence, to_row = chunk.sequence, first_row - chunk.start
        for image, encoded in zip(sequence.request.images, sequence.images, strict=True):
            if image.start >= chunk.end:
                break
            if chunk.start < image.start + image.length:
                positions = encoded.placeholders + image.start
                own = slice(*positions.searchsorted([chunk.start, chunk.end]))
                rows.append(positions[own] + to_row)
                features.append(encoded.features[own])
            if (grid := encoded.grid) is not None:
                if grids is None:
                    grids = np.tile(step.locate_rows()[1], (len(grid), 1))
                # Every token after an image is shifted by as much as the first such token is.
                offsets = np.arange(max(chunk.start, image.start), chunk.end) - image.start
                moves = grid[:, (offsets := offsets.clip(max=image.length))] - offsets
                grids[:, first_row + chunk.size - len(offsets) : first_row + chunk.size] += moves
        for span in sequence.whole_spans:
            if (start := max(span.start, chunk.start)) < span.stop <= chunk.end:
                lookahead[start + to_row : span.stop + to_row] = np.arange(span.stop - start)[::-1]
    has_rows = any(map(len, rows))
    return replace(
        step,
        images=ImageRows(np.concatenate(rows), torch.cat(features)) if has_rows else None,
        lookahead=lookahead if lookahead.any() else None,
        rope_positions=grids,
    )
