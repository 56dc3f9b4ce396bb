"""Encodes images with a model's own processor and vision tower.

The whole model is run on one image's tokens, and stopped where it calls its text model. What it
passes there is all that the image contributes, whatever the tower and the projector look like.
"""

import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PROCESSOR_MAPPING, BaseImageProcessor, GradientCheckpointingLayer

from gpu_worker.engine.adapter.attention import MAX_HEAD_DIM, Mask
from gpu_worker.engine.backends.base import Backend
from gpu_worker.engine.backends.host_memory import reusing_freed_memory
from gpu_worker.engine.errors import ProbeFailure, RequestError
from gpu_worker.engine.executor.images import EncodedImage
from gpu_worker.engine.image_files import decode
from gpu_worker.engine.request import ImageTokens

MAX_CACHED_SIZES = 4096


class ReachedTextModel(Exception):
    """This ends a forward pass early. It holds the arguments of the text model."""


def has_vision_tower(config: Any) -> bool:
    return getattr(config, "vision_config", None) is not None


def load_processor(folder: Path, config: Any) -> Any:
    """Load the processor with a blank in place of its video part, which would need torchvision."""
    name = transformers.ProcessorMixin.get_processor_dict(folder)[0].get("processor_class")
    own: Any = getattr(transformers, name) if name else PROCESSOR_MAPPING[type(config)]
    lenient: Any = type(own.__name__, (own,), {"check_argument_for_proper_class": lambda *_: None})
    blank = (
        {"video_processor": BaseImageProcessor()}
        if "video_processor" in own.get_attributes()
        else {}
    )
    return lenient.from_pretrained(folder, local_files_only=True, trust_remote_code=False, **blank)


def tower_blocks(model: Any) -> list[nn.Module]:
    own = set(model.get_decoder().modules())
    return [
        m for m in model.modules() if isinstance(m, GradientCheckpointingLayer) and m not in own
    ]


class BackendAttention(TorchFunctionMode):
    """Sends the calls of torch's attention that have no mask to the backend's kernel."""

    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self._backend = backend

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = kwargs or {}
        if function is F.scaled_dot_product_attention and self._suits(args, options):
            scale = options.get("scale") or args[0].shape[-1] ** -0.5
            return self._backend.attend_unmasked(args[0], args[1], args[2], scale)
        return function(*args, **options)

    def _suits(self, args: tuple[Any, ...], options: dict[str, Any]) -> bool:
        if len(args) != 3 or options.get("attn_mask") is not None or options.get("is_causal"):
            return False
        query, key, value = args
        is_usual = query.dim() == 4 and query.dtype == self._backend.activation_dtype
        return bool(
            is_usual and query.shape == key.shape == value.shape and key.shape[-1] <= MAX_HEAD_DIM
        )


class TransformersTower:
    on_progress: Callable[[], None] = staticmethod(lambda: None)

    def __init__(self, model: Any, processor: Any, backend: Backend) -> None:
        """The model's text model must be one whose masks are `Mask`s."""
        self._model, self._processor, self._device = model, processor, backend.device
        # Only the CPU has a kernel of its own for this attention.
        self._attention = BackendAttention(backend) if self._device.type == "cpu" else nullcontext()
        self.tokens = ImageTokens(str(processor.image_token), int(model.config.image_token_id))
        # The masks show which types of layer see an image whole, once one has been encoded.
        self.whole_image_layers: set[str] = set()
        self.processor_options: dict[str, Any] = {}
        self._lock = threading.Lock()  # A tokenizer changes its settings as it is called.
        self._cached_text_for = lru_cache(MAX_CACHED_SIZES)(self._text_for)
        for block in tower_blocks(model):
            block.register_forward_pre_hook(self._before_block)

    def text_for(self, size: tuple[int, int]) -> str:
        return self._cached_text_for(size)

    def encode(self, file: bytes, name: str) -> EncodedImage:
        try:
            with reusing_freed_memory():
                return self.encode_pixels(decode(file, name))
        except torch.OutOfMemoryError:
            message = f"{name} is too large for the memory that this worker has to encode it."
            raise RequestError("invalid_image", message) from None

    def encode_pixels(self, image: Image.Image) -> EncodedImage:
        # The text after the image shows where RoPE's positions go on.
        inputs = self.process(f"{self.tokens.marker}.", [image])
        given = self._text_model_inputs(inputs)
        found = np.flatnonzero(inputs["input_ids"][0].numpy() == self.tokens.placeholder)
        first, end = int(found[0]), int(found[-1]) + 1
        layers = [given["inputs_embeds"][0, found], *(given.get("deepstack_visual_embeds") or ())]
        grid, axes = None, given.get("position_ids")
        if axes is not None and axes.dim() == 3:
            grid = (axes[:, 0, first : end + 1] - first).int().cpu().numpy()
        runs = np.split(found, np.flatnonzero(np.diff(found) > 1) + 1)
        is_whole = self._note_masks(given.get("attention_mask"), first)
        return EncodedImage(
            (found - first).astype(np.int32),
            torch.stack(layers, 1).cpu(),
            grid,
            [range(run[0] - first, run[-1] + 1 - first) for run in runs] if is_whole else [],
        )

    def process(self, text: str, images: list[Image.Image]) -> Any:
        options = {"add_special_tokens": False, "return_tensors": "pt", **self.processor_options}
        try:
            with self._lock:
                return self._processor(text=[text], images=[images], **options)
        except ValueError as error:
            message = f"The model's processor refused an image: {error!s:.300}"
            raise RequestError("invalid_image", message) from error

    def _before_block(self, _: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        self.on_progress()
        # Patches arrive transposed, and every norm would otherwise have to copy them.
        if inputs and isinstance(inputs[0], Tensor):
            return inputs[0].contiguous(), *inputs[1:]
        return inputs

    def _text_for(self, size: tuple[int, int]) -> str:
        ids = self.process(self.tokens.marker, [Image.new("RGB", size)])["input_ids"][0]
        with self._lock:
            return str(self._processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def _text_model_inputs(self, inputs: Any) -> dict[str, Any]:
        def stop(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            raise ReachedTextModel(kwargs)

        dtype = self._model.get_input_embeddings().weight.dtype
        on_device = {
            name: value.to(self._device, dtype if value.is_floating_point() else None)
            for name, value in inputs.items()
            if isinstance(value, Tensor)
        }
        decoder = self._model.get_decoder()
        with decoder.register_forward_pre_hook(stop, with_kwargs=True, prepend=True):
            try:
                with self._attention:
                    self._model(**on_device, use_cache=False)
            except ReachedTextModel as reached:
                given: dict[str, Any] = reached.args[0]
                return given
            finally:
                # Qwen's models would otherwise move the positions of whatever they are given next.
                with suppress(AttributeError):
                    self._model.base_model.rope_deltas = None
        raise ProbeFailure("it has no text model of its own")

    def _note_masks(self, masks: Any, first: int) -> bool:
        """Note which types of layer let an image's first token see its second. Return if any do."""
        second = torch.tensor([first + 1], device=self._device)
        for layer_type, mask in masks.items() if isinstance(masks, dict) else ():
            if isinstance(mask, Mask) and mask.sees(first, second):
                self.whole_image_layers.add(layer_type)
        return bool(self.whole_image_layers)
