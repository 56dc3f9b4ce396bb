"""A model with its real sizes and no real weights, which takes little time and memory to run.

Its matrices are replaced by cheap functions that still mix their inputs. So it shows how the model
treats tokens, positions and caches, before any weight has been downloaded.
"""

import copy
import math
import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer

from gpu_worker.engine.adapter.architecture import build_skeleton
from gpu_worker.engine.adapter.layers import WeightLoader, is_experts
from gpu_worker.engine.backends.base import Matrix, Stack
from gpu_worker.engine.backends.quantization import Weight, to_dense
from gpu_worker.engine.backends.reference import ReferenceBackend
from gpu_worker.engine.config.spec import AdaptedSpec
from gpu_worker.engine.models.weights import Weights

NOISE_SIZE, MAX_OFFSET = 2**21, 2**16
FULL_BLOCKS = 2  # All of a model's blocks together have the effect of this many.
NARROW_MLP = 32
CPU = torch.device("cpu")


class HollowBackend(ReferenceBackend):
    def __init__(self, device: torch.device = CPU, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(device, dtype)
        generator = torch.Generator().manual_seed(0)
        noise = torch.empty(NOISE_SIZE).uniform_(-(3**0.5), 3**0.5, generator=generator)
        self.noise = noise.to(device, dtype)

    def matrix(self, weight: Weight) -> Matrix:
        return HollowMatrix(to_dense(weight), self.noise)

    def stack(self, weights: Sequence[Weight]) -> Stack:
        """The experts differ only by a factor, so that a step needs no loop over them."""
        matrix = self.matrix(weights[0])

        def multiply_chosen(x: Tensor, chosen: Tensor) -> Tensor:
            return (matrix(x).unsqueeze(1) * self.noise[chosen].unsqueeze(2)).flatten(0, 1)

        return multiply_chosen


class HollowMatrix:
    def __init__(self, weight: Tensor, noise: Tensor) -> None:
        (self._width, self._depth), self._noise = weight.shape, noise
        self._offset = int(weight[0, 0].abs() * 1e6) % MAX_OFFSET

    def __call__(self, x: Tensor) -> Tensor:
        """Each output is a sum of two inputs, with weights of its own."""
        repeats, width = -(-self._width // self._depth), self._width
        first, second = self._noise[self._offset :][: 2 * width].view(2, width) * 0.7
        near, far = (x.roll(shift, 1).repeat(1, repeats)[:, :width] for shift in (1, self._offset))
        return near.mul_(first).addcmul_(far, second)

    def rows(self, indices: Tensor) -> Tensor:
        return self._noise[self._offset :].unfold(0, self._depth, 1)[indices]


class HollowWeights:
    """Random weights. A large one is a view of a few values, whose rows overlap."""

    def __init__(self, model: Any, noise: Tensor) -> None:
        self._buffers, self._noise = dict(model.named_buffers()), noise
        self._names = model.state_dict().keys() - model.all_tied_weights_keys.keys()

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def take(self, name: str, *shape: int) -> Tensor:
        if name in self._buffers:
            buffer: Tensor = self._buffers[name]
            return buffer
        offset = zlib.crc32(name.encode()) % MAX_OFFSET
        values = self._noise[offset : offset + sum(shape) + 1] * 0.3
        if len(shape) > 1:
            values *= 3 / math.sqrt(max(shape[-1], 9))
        elif name.endswith(("weight", "scale")):
            values += 1
        return values.as_strided(shape, [1] * len(shape))


class HollowLoader(WeightLoader):
    def __init__(self, spec: AdaptedSpec, weights: Weights, backend: HollowBackend) -> None:
        super().__init__(replace(spec, quantization=None), weights, backend)

    def keep(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.numel() > NOISE_SIZE else tensor.contiguous()


def build_hollow(spec: AdaptedSpec, backend: HollowBackend) -> Any:
    model = build_skeleton(spec)
    if any(map(_multiplies_large_weights_itself, model.modules())):
        # Such a module is an MLP, and its width changes nothing that a probe looks for.
        config = copy.deepcopy(spec.config)
        for name in ("intermediate_size", "ffn_hidden_size"):
            for part in (config.get_text_config(), getattr(config, "ffn_config", None)):
                if hasattr(part, name):
                    setattr(part, name, NARROW_MLP)
        model = build_skeleton(replace(spec, config=config))
    weights = HollowWeights(model, backend.noise)
    HollowLoader(spec, weights, backend).load(model)
    blocks = [m for m in model.get_decoder().modules() if isinstance(m, GradientCheckpointingLayer)]
    for block in blocks:
        block.register_forward_hook(partial(_damp, min(FULL_BLOCKS / len(blocks), 1)))
    return model


def _multiplies_large_weights_itself(module: nn.Module) -> bool:
    sizes = (
        p.numel()
        for name, p in module.named_parameters(recurse=False)
        if name != "weight" or p.dim() > 2
    )
    return not is_experts(module) and max(sizes, default=0) > 8 * NOISE_SIZE


def _damp(share: float, _: Any, inputs: tuple[Any, ...], output: Any) -> Any:
    """Keep a share of a block's effect, since a deep random model would blow up rounding errors."""
    result, *others = output if isinstance(output, tuple) else (output,)
    if not (inputs and isinstance(result, Tensor) and inputs[0].shape == result.shape):
        return output
    result = inputs[0].lerp(result, share)
    return (result, *others) if isinstance(output, tuple) else result
