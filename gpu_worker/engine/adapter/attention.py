"""The engine's paged attention, as an implementation of transformers' attention interface.

A step's sequences reach the model as one long row of tokens, with no padding. The model applies its
own RoPE, and each of its calls for attention is then one layer of the KV cache.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from gpu_worker.engine.adapter.layers import MULTIPLE
from gpu_worker.engine.backends.base import Backend, Scoring, page_bytes
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.config.cache_layout import CacheLayout
from gpu_worker.engine.config.spec import HeadShape
from gpu_worker.engine.errors import ProbeFailure

IMPLEMENTATION = "headrace"
MAX_HEAD_DIM = 512

# This takes queries, keys and values as [1, head, row, feature], a mask and transformers' options.
AttentionFunction = Callable[[Tensor, Tensor, Tensor, "Mask | None", dict[str, Any]], Tensor]


@dataclass(frozen=True)
class Mask:
    """A mask as the rule that transformers would build it from."""

    rule: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

    def __getitem__(self, _: Any) -> "Mask":
        """Gemma 4 slices its mask to the rows that need logits, which here are all of them."""
        return self

    def sees(self, query: int, keys: Tensor) -> Tensor:
        first = keys.new_zeros(())
        return self.rule(first, first, keys.new_tensor(query), keys).expand(len(keys))


@dataclass(frozen=True)
class AttentionCall:
    shape: HeadShape  # Queries, keys and values are all padded to its head_dim.
    window: int  # This is 0 if the call has no window, or one that no context can fill.
    layer_type: str  # This is transformers' name for the kind of layer.
    # This is the call whose keys and values are cached. Some layers reuse an earlier one's.
    owner: int
    has_scoring: bool  # The call has sinks, or a cap on its scores.


class AttentionSwitch:
    """Sends a model's calls for attention to `function`, which is set for each forward pass."""

    function: AttentionFunction

    def __init__(self, model: Any) -> None:
        decoder = model.get_decoder()
        for module in model.modules():
            module.attention_switch = self
        configs: list[Any] = [getattr(module, "config", None) for module in decoder.modules()]
        for config in (model.config.get_text_config(), *configs):
            if hasattr(config, "_attn_implementation"):
                config._attn_implementation = IMPLEMENTATION


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> tuple[Tensor, None]:
    switch: Any = module.attention_switch
    return switch.function(query, key, value, attention_mask, options), None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, lambda mask_function, **_: Mask(mask_function))


def attend_plainly(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    attended = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    return attended.transpose(1, 2).contiguous()


class AttentionTracer:
    """Attends within one sequence with no cache, and lists the calls that a model makes."""

    def __init__(self, max_context: int) -> None:
        self.calls: list[AttentionCall] = []
        self._max_context = max_context
        self._inputs: list[tuple[Tensor, Tensor]] = []

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Mask | None, options: dict[str, Any]
    ) -> Tensor:
        if not isinstance(mask, Mask | None) or options.get("position_bias") is not None:
            raise ProbeFailure("it adds to its attention scores")
        size = max(query.shape[-1], value.shape[-1])
        shape = HeadShape(query.shape[1], key.shape[1], size + -size % MULTIPLE)
        if shape.head_dim > MAX_HEAD_DIM:
            raise ProbeFailure("its heads are too large for the kernels")
        window = self._window_of(mask) if mask else options.get("sliding_window") or 0
        reused = (
            index
            for index, (call, (k, v)) in enumerate(zip(self.calls, self._inputs, strict=True))
            if k is key and v is value and (call.shape, call.window) == (shape, window)
        )
        has_scoring = bool(options.get("softcap")) or options.get("s_aux") is not None
        is_sliding = window or options.get("sliding_window")
        layer_type = "sliding_attention" if is_sliding else "full_attention"
        owner = next(reused, len(self.calls))
        self.calls.append(AttentionCall(shape, window, layer_type, owner, has_scoring))
        self._inputs.append((key, value))
        return attend_plainly(query, key, value)

    def _window_of(self, mask: Mask) -> int:
        """Return the mask's sliding window. Raise ProbeFailure if it has any other pattern."""
        keys, last = torch.arange(self._max_context), self._max_context - 2
        window = int(mask.sees(last, keys).sum())
        for query in (0, last // 3, last - 1, last):
            if not mask.sees(query, keys).equal((query - window < keys) & (keys <= query)):
                raise ProbeFailure("its mask is neither causal nor a sliding window")
        return window if window <= last else 0


class PagedAttention:
    """The KV cache of a model's calls. Calls whose heads differ in shape are stored apart."""

    def __init__(self, calls: Sequence[AttentionCall], backend: Backend, max_context: int) -> None:
        self._calls, self._backend = calls, backend
        owners = [index for index, call in enumerate(calls) if call.owner == index]
        self.layout = CacheLayout.of_windows([calls[n].window for n in owners], max_context)
        places = dict(zip(owners, self.layout.places, strict=True))
        # Each shape has pages of its own under the same numbers, for only the layers that need it.
        indices: defaultdict[HeadShape, dict[int, int]] = defaultdict(dict)
        own = []
        for call in calls:
            (group, index), used = places[call.owner], indices[call.shape]
            own.append((group, used.setdefault(index, len(used))))
        self._layouts = {
            shape: replace(
                self.layout,
                layers_per_page=len(used),
                places=tuple(
                    p if c.shape == shape else (0, 0) for c, p in zip(calls, own, strict=True)
                ),
            )
            for shape, used in indices.items()
        }
        self.page_bytes = sum(page_bytes(backend, *each) for each in self._layouts.items())

    def allocate(self, num_pages: int) -> Callable[[StepInput, Collection[str]], AttentionFunction]:
        """Return a function that prepares a step, given the layer types that see images whole."""
        allocate = self._backend.allocate_cache
        caches = {shape: allocate(shape, own, num_pages) for shape, own in self._layouts.items()}

        def prepare(step: StepInput, whole_image_layers: Collection[str]) -> AttentionFunction:
            attends = {shape: cache.attention(step) for shape, cache in caches.items()}
            calls = enumerate(self._calls)

            def attend(query: Tensor, key: Tensor, value: Tensor, _: Any, options: Any) -> Tensor:
                layer, call = next(calls)
                sinks = options.get("s_aux")
                scoring = Scoring(
                    options.get("softcap") or 0,
                    None if sinks is None else sinks.float().view(-1),
                    call.layer_type in whole_image_layers,
                )
                qkv = self._join(query, key, value, options.get("scaling"), call.shape.head_dim)
                attended = attends[call.shape](layer, qkv, None, scoring)
                attended = attended.view(1, len(qkv), -1, call.shape.head_dim)
                return attended[..., : value.shape[-1]].contiguous().to(query.dtype)

            return attend

        return prepare

    def _join(
        self, query: Tensor, key: Tensor, value: Tensor, scaling: float | None, size: int
    ) -> Tensor:
        """Return rows as the kernels take them, which divide each score by the root of `size`."""
        factor = (scaling or query.shape[-1] ** -0.5) * size**0.5
        parts = [query if abs(factor - 1) < 1e-7 else query * factor, key, value]
        parts = [p if p.shape[-1] == size else F.pad(p, (0, size - p.shape[-1])) for p in parts]
        joined = torch.cat([part.transpose(1, 2) for part in parts], 2).contiguous()
        return joined.view(query.shape[2], -1).to(self._backend.activation_dtype)
