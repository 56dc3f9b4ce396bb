"""Runs a model whose attention cannot be replaced, such as BLOOM with its biased scores.

The keys and values still live in the engine's pages. They are gathered into a transformers cache
for each call of the model, which is slower than reading them in place.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from gpu_worker.engine.adapter.recurrent import cache_parameter
from gpu_worker.engine.backends.base import Backend
from gpu_worker.engine.backends.host_memory import zeros_on
from gpu_worker.engine.backends.step_input import Int32s, StepInput
from gpu_worker.engine.errors import ProbeFailure
from gpu_worker.engine.hardware.transfer import upload

# This holds the [head, feature] shapes of one token's keys and of its values.
LayerShapes = tuple[tuple[int, ...], tuple[int, ...]]
# Decodes run together only while they would gather at most this many bytes, padding included.
MAX_GATHERED_BYTES = 256 * 2**20


def trace_shapes(model: Any, token_ids: Tensor) -> list[LayerShapes]:
    if not (name := cache_parameter(model)):
        raise ProbeFailure("it takes no cache of keys and values")
    cache: Any = DynamicCache()
    model(input_ids=token_ids, use_cache=True, **{name: cache})
    if not cache.layers or any(layer.keys.shape[2] != token_ids.shape[1] for layer in cache.layers):
        raise ProbeFailure("it does not cache a key and a value for each token")
    return [(each.keys.shape[1::2], each.values.shape[1::2]) for each in cache.layers]


class GatheredCache:
    def __init__(
        self, model: Any, shapes: Sequence[LayerShapes], backend: Backend, *, allows_padding: bool
    ) -> None:
        """If the model `allows_padding`, decodes of different lengths share a call."""
        self._model, self._shapes, self._backend = model, shapes, backend
        self._allows_padding = allows_padding
        self._cache_name = cache_parameter(model) or ""
        self._token_bytes = backend.dtype.itemsize * sum(math.prod(s) for kv in shapes for s in kv)
        self.page_bytes = backend.page_size * self._token_bytes

    def allocate(self, num_pages: int) -> Callable[[Tensor, StepInput, Any], Tensor]:
        """Return a forward pass. Its last argument chooses the rows that reach the output head."""
        backend, slots = self._backend, num_pages * self._backend.page_size
        stores = [
            [zeros_on(backend.device, (slots, *shape), backend.dtype) for shape in both]
            for both in self._shapes
        ]

        def forward(token_ids: Tensor, step: StepInput, head: Any) -> Tensor:
            logits, order = [], []
            for sequences in self._batches(step):
                length = int(step.query_lengths[sequences[0]])
                rows = step.query_starts[sequences, None] + np.arange(length)
                is_sampled = np.isin(rows.ravel(), step.sampled_rows)
                head.rows = upload(np.flatnonzero(is_sampled), backend.device)
                own = token_ids[upload(rows, backend.device)].long()
                logits.append(head.select(self._run(own, step, sequences, stores)))
                order.append(rows.ravel()[is_sampled])
            return torch.cat(logits)[upload(np.concatenate(order).argsort(), backend.device)]

        return forward

    def _run(
        self, token_ids: Tensor, step: StepInput, sequences: list[int], stores: list[list[Tensor]]
    ) -> Tensor:
        device, size, new = token_ids.device, self._backend.page_size, token_ids.shape[1]
        lengths = step.context_lengths[sequences, None]
        # Shorter sequences are padded on the left, with copies of their first token.
        positions = np.arange(-lengths.max(), 0) + lengths
        is_real, positions = positions >= 0, positions.clip(0)
        pages = step.page_tables[0, step.table_starts[sequences, None] + positions // size]
        slots = upload(pages.astype(np.int64) * size + positions % size, device)
        cache: Any = DynamicCache()
        dtype = self._backend.activation_dtype
        for layer, both in enumerate(stores if slots.shape[1] > new else ()):
            keys, values = (store[slots[:, :-new]].transpose(1, 2).to(dtype) for store in both)
            cache.update(keys, values, layer)
        inputs: dict[str, Any] = {self._cache_name: cache}
        if not is_real.all():
            inputs["attention_mask"] = upload(is_real, device).long()
            inputs["position_ids"] = upload(positions[:, -new:], device).long()
        logits: Tensor = self._model(input_ids=token_ids, use_cache=True, **inputs).logits
        for cached, both in zip(cache.layers, stores, strict=True):
            for store, tensor in zip(both, (cached.keys, cached.values), strict=True):
                store[slots[:, -new:]] = tensor[:, :, -new:].transpose(1, 2).to(store.dtype)
        return logits

    def _batches(self, step: StepInput) -> Iterator[list[int]]:
        """Yield the sequences of each call. One that reads what another writes comes after it."""
        ends, lengths = step.context_lengths, step.query_lengths
        readers = _reading_others_pages(step, self._backend.page_size)
        batch: list[int] = []
        for sequence in np.lexsort((ends, lengths)).tolist():
            if sequence in readers:
                continue
            if batch:
                first = batch[0]
                may_pad = self._allows_padding and lengths[first] == 1
                is_alike = may_pad or ends[first] == ends[sequence]
                size = (len(batch) + 1) * int(ends[sequence]) * self._token_bytes
                if lengths[first] != lengths[sequence] or not is_alike or size > MAX_GATHERED_BYTES:
                    yield batch
                    batch = []
            batch.append(sequence)
        if batch:
            yield batch
        # A sequence begins after the pages that it reads, and their writer began before those.
        yield from ([sequence] for sequence in sorted(readers, key=(ends - lengths).__getitem__))


def _reading_others_pages(step: StepInput, page_size: int) -> set[int]:
    pages: Int32s = step.page_tables[0]
    owners = np.arange(len(step.context_lengths)).repeat(np.diff(step.table_starts))
    index = np.arange(len(pages)) - step.table_starts[owners]
    firsts = (step.context_lengths - step.query_lengths)[owners] // page_size
    is_written = (index >= firsts) & (index * page_size < step.context_lengths[owners])
    return set(owners[(index < firsts) & np.isin(pages, pages[is_written])].tolist())
