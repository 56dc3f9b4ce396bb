"""Random weights generated on the device, so that a model of any shape needs no download."""

import zlib

import torch
from torch import Tensor


class RandomWeights:
    """Random weights, seeded by tensor name and scaled so that a matmul preserves variance."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __contains__(self, name: str) -> bool:
        # Reporting no `lm_head` makes a model with tied embeddings reuse its embedding matrix as
        # the output head. The loader looks for `lm_head` only if the embeddings are tied.
        return name.endswith(".weight") and name != "lm_head.weight"

    def take(self, name: str, *shape: int) -> Tensor:
        if self._device.type == "meta":
            return torch.empty(shape, dtype=torch.bfloat16, device=self._device)
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(shape, generator=generator, device=generator.device)
        if len(shape) == 1:
            return noise.mul_(0.1).add_(1).bfloat16()
        return noise.div_(shape[1] ** 0.5).bfloat16()
