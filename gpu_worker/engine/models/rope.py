"""Rotary position embeddings, as one table for all layers."""

import math

import torch
from torch import Tensor

from gpu_worker.engine.models.spec import ModelSpec


def rotary_table(spec: ModelSpec, length: int) -> Tensor:
    """Float32 [position, head_dim]: half a row of cosines, then half a row of sines."""
    angles = torch.outer(torch.arange(length, dtype=torch.float32), _frequencies(spec))
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def _frequencies(spec: ModelSpec) -> Tensor:
    rope = spec.rope
    exponents = torch.arange(0, spec.head_dim, 2, dtype=torch.float32) / spec.head_dim
    frequencies: Tensor = 1 / rope["rope_theta"] ** exponents
    if rope["rope_type"] == "linear":
        frequencies /= rope["factor"]
    elif rope["rope_type"] == "llama3":
        # Slow waves are stretched, fast ones are kept, and those between are blended.
        turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = torch.lerp(frequencies / rope["factor"], frequencies, kept)
    return frequencies
