"""A transformers model that takes the engine's steps."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gpu_worker.engine.adapter.attention import AttentionCall, AttentionSwitch, PagedAttention
from gpu_worker.engine.adapter.fusions import fuse_norms
from gpu_worker.engine.adapter.layers import PackedView, is_experts
from gpu_worker.engine.adapter.own_attention import GatheredCache, LayerShapes
from gpu_worker.engine.adapter.recurrent import RecurrentCall, RecurrentLayers
from gpu_worker.engine.backends.base import Backend, Forward
from gpu_worker.engine.backends.self_check import KernelUses
from gpu_worker.engine.backends.step_input import ImageRows, StepInput
from gpu_worker.engine.config.cache_layout import CacheLayout
from gpu_worker.engine.config.families import Activation
from gpu_worker.engine.config.spec import AdaptedSpec
from gpu_worker.engine.hardware.transfer import upload
from gpu_worker.engine.models.sharding import WHOLE_MODEL
from gpu_worker.engine.options import Quantization

MAX_SMALL_WEIGHT = 2**20  # A larger weight that no backend has packed means a matmul in torch.


@dataclass(frozen=True, kw_only=True)
class AdapterPlan:
    """How a model is run. `probe.py` finds a plan that gives transformers' own results."""

    attention: Sequence[AttentionCall] = ()
    recurrent: Sequence[RecurrentCall] = ()
    # The recurrent modules take a prefill one token at a time.
    is_stepwise: bool = False
    # If this is set, the model keeps its own attention, and caches keys and values of these shapes.
    own_attention: Sequence[LayerShapes] = ()
    # Padding changes no result. This matters for an encoder, or a model with its own attention.
    allows_padding: bool = False
    mlps: Mapping[str, Activation] = field(default_factory=dict)
    uses: KernelUses | None = None


class SampledRows:
    """Keeps the output head from computing logits that nobody wants."""

    rows: Tensor

    def __init__(self, model: Any, vocab_size: int) -> None:
        self._vocab_size, self._was_selected = vocab_size, False
        if (head := model.get_output_embeddings()) is not None:
            head.register_forward_pre_hook(self._select_inputs)

    def select(self, logits: Tensor) -> Tensor:
        logits = logits.flatten(0, 1)[:, : self._vocab_size]
        was_selected, self._was_selected = self._was_selected, False
        return (logits if was_selected else logits[self.rows]).contiguous()

    def _select_inputs(self, _: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        self._was_selected = True
        return inputs[0].flatten(0, 1)[self.rows].unsqueeze(0), *inputs[1:]


class AdaptedModel:
    shard = WHOLE_MODEL
    # In layers of these types, each of an image's tokens sees all the others.
    whole_image_layers: Collection[str] = ()

    def __init__(
        self,
        spec: AdaptedSpec,
        plan: AdapterPlan,
        model: Any,
        backend: Backend,
        max_context: int,
        quantize: Quantization = "none",
    ) -> None:
        """Take over a transformers model that has its weights."""
        self.spec, self.backend, self.max_context = spec, backend, max_context
        self.quantize, self.transformer = quantize, model
        self._head = SampledRows(model, spec.vocab_size)
        self._images: ImageRows | None = None
        self._gathered = None
        fuse_norms(model, backend)
        self._paged = PagedAttention(plan.attention, backend, max_context)
        self._states = RecurrentLayers(model, plan.recurrent, backend, is_stepwise=plan.is_stepwise)
        self._is_light = _leaves_torch_light_work(model, plan)
        self.layout: CacheLayout = self._paged.layout
        self.page_bytes, self.state_bytes = self._paged.page_bytes, self._states.state_bytes
        self.implementation = f"transformers' {spec.architecture}"
        if plan.own_attention:
            self._gathered = GatheredCache(
                model, plan.own_attention, backend, allows_padding=plan.allows_padding
            )
            self.page_bytes = self._gathered.page_bytes
            self.implementation += " with its own attention"
        else:
            self._switch = AttentionSwitch(model)
            model.get_decoder().register_forward_pre_hook(self._insert_images, with_kwargs=True)

    def allocate_cache(self, num_pages: int, num_states: int) -> Forward:
        """Return a forward pass, which holds the cache."""
        if self._gathered:
            run = self._gathered.allocate(num_pages)
            return lambda token_ids, step: run(token_ids, step, self._head)
        prepare_attention = self._paged.allocate(num_pages)
        prepare_states = self._states.allocate(num_states)

        def forward(token_ids: Tensor, step: StepInput) -> Tensor:
            device, axes = token_ids.device, step.rope_positions
            self._switch.function = prepare_attention(step, self.whole_image_layers)
            prepare_states(step)
            self._head.rows, self._images = upload(step.sampled_rows, device), step.images
            positions = step.locate_rows()[1][None] if axes is None else axes[:, None]
            try:
                output = self.transformer(
                    input_ids=token_ids.long().unsqueeze(0),
                    position_ids=upload(positions, device).long(),
                    use_cache=False,
                )
            finally:
                self._images = None
            return self._head.select(output.logits)

        return forward

    def compute(self, token_ids: Tensor, step: StepInput, cache: Forward) -> Tensor:
        if not self._is_light:
            return cache(token_ids, step)
        with self.backend.between_light_operations(len(token_ids), self.spec.hidden_size):
            return cache(token_ids, step)

    def _insert_images(self, _: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Give the text model what the whole model would have given it for the step's images."""
        if not self._images:
            return
        embeddings = kwargs["inputs_embeds"]
        rows = upload(self._images.rows, embeddings.device).long()
        first, *deeper = self._images.features.to(embeddings).unbind(1)
        embeddings[0, rows] = first
        if deeper:
            is_image = embeddings.new_zeros(embeddings.shape[:2], dtype=torch.bool)
            kwargs["visual_pos_masks"] = is_image.index_fill_(1, rows, True)
            kwargs["deepstack_visual_embeds"] = deeper


def _leaves_torch_light_work(model: Any, plan: AdapterPlan) -> bool:
    """Say whether the backend runs every matmul and all attention, so that torch does little."""
    if plan.recurrent or plan.own_attention or any(map(is_experts, model.modules())):
        return False
    weights = model.get_decoder().parameters()
    return all(isinstance(each, PackedView) or each.numel() <= MAX_SMALL_WEIGHT for each in weights)
