"""Runs any of transformers' encoders and classifiers, in padded batches of similar lengths."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpu_worker.engine.adapter.fusions import fuse_norms
from gpu_worker.engine.backends.base import Backend
from gpu_worker.engine.config.spec import AdaptedSpec
from gpu_worker.engine.hardware.transfer import upload
from gpu_worker.engine.request import Request

# A call of the model costs about as much as this many tokens, so that much padding is worth saving.
PADDING_PER_CALL = {"cpu": 48, "cuda": 4096}


class AdaptedEncoder:
    def __init__(
        self, spec: AdaptedSpec, model: Any, backend: Backend, *, allows_padding: bool
    ) -> None:
        """Unless the model `allows_padding`, it gets one text at a time."""
        self.spec, self.backend = spec, backend
        self.implementation = f"transformers' {spec.model_class.__name__}"
        self._model, self._allows_padding = model, allows_padding
        text_config = model.config.get_text_config()
        text_config.use_cache = False
        self._padding = getattr(text_config, "pad_token_id", None) or 0
        fuse_norms(model, backend)

    def encode(self, requests: Sequence[Request]) -> Tensor:
        return torch.cat([self._encode_padded(batch) for batch in self._batches(requests)])

    def _encode_padded(self, requests: Sequence[Request]) -> Tensor:
        lengths = np.array([len(request.prompt) for request in requests])
        is_real = np.arange(lengths.max()) < lengths[:, None]
        arrays = {"input_ids": np.full(is_real.shape, self._padding), "attention_mask": 1 * is_real}
        arrays["input_ids"][is_real] = np.concatenate([request.prompt for request in requests])
        if any(request.token_types for request in requests):
            arrays["token_type_ids"] = types = np.zeros(is_real.shape, np.int64)
            for row, request in zip(types, requests, strict=True):
                row[: len(request.token_types)] = list(request.token_types)
        device = self.backend.device
        result: Tensor = self._model(**{name: upload(a, device) for name, a in arrays.items()})[0]
        if self.spec.task == "classify":
            return result
        return result.flatten(0, 1)[upload(np.flatnonzero(is_real), device)]

    def _batches(self, requests: Sequence[Request]) -> Iterator[Sequence[Request]]:
        """Cut requests that are sorted by length into batches that need little padding."""
        max_padding = PADDING_PER_CALL[self.backend.device.type] if self._allows_padding else -1
        first = total = 0
        for index, request in enumerate(requests):
            if index > first and (index - first) * len(request.prompt) - total > max_padding:
                yield requests[first:index]
                first, total = index, 0
            total += len(request.prompt)
        yield requests[first:]
