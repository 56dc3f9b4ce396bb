"""Rotary position embeddings, as tables. Kernels turn each feature with the one half a head on."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.engine.config.spec import Rope


def rotary_table(rope: Rope | None, head_dim: int, length: int) -> Tensor:
    """Float32 [position, head_dim]: half a row of cosines, then half a row of sines."""
    frequencies = _frequencies(rope, _rotated(rope, head_dim), length) if rope else torch.zeros(0)
    angles = torch.outer(torch.arange(length, dtype=torch.float32), frequencies)
    scale, still = _scale(rope) if rope else 1, (0, head_dim // 2 - len(frequencies))
    cosines, sines = F.pad(angles.cos() * scale, still, value=1), F.pad(angles.sin() * scale, still)
    return torch.cat([cosines, sines], dim=-1)


def pair_up(weight: Tensor, rope: Rope | None, head_dim: int) -> Tensor:
    """Reorders the outputs of a query or key projection, if the model rotates only some of them.

    Those come to lie half a head from their partners, and the rest where the table turns nothing.
    A score is a sum over a head's features, so their order does not change it.
    """
    if not rope or (rotated := _rotated(rope, head_dim)) == head_dim:
        return weight
    parts = torch.arange(head_dim).tensor_split([rotated])
    order = torch.cat([part.view(2, -1) for part in parts], dim=1).flatten()
    return weight.view(-1, head_dim, weight.shape[1])[:, order].flatten(0, 1)


def _rotated(rope: Rope, head_dim: int) -> int:
    return int(head_dim * rope.get("partial_rotary_factor", 1))


def _frequencies(rope: Rope, features: int, length: int) -> Tensor:
    exponents = torch.arange(0, features, 2, dtype=torch.float32) / features
    frequencies: Tensor = 1 / rope["rope_theta"] ** exponents
    original = rope.get("original_max_position_embeddings", 0)
    match rope["rope_type"]:
        case "linear":
            return frequencies / float(rope["factor"])
        case "longrope":
            factors = rope["long_factor" if length > original else "short_factor"]
            return frequencies / torch.tensor(factors)
        case "llama3":
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = (frequencies * original / (2 * math.pi) - low) / (high - low)
        case "yarn":
            first, last = _yarn_band(rope, features)
            kept = 1 - (torch.arange(features // 2) - first) / ((last - first) or 1e-3)
        case _:
            return frequencies
    # Slow waves are stretched, fast ones are kept, and those between are blended.
    return torch.lerp(frequencies / rope["factor"], frequencies, kept.clamp(0, 1))


def _yarn_band(rope: Rope, features: int) -> tuple[float, float]:
    """The pairs that turn `beta_fast` and `beta_slow` times over the original context."""
    radians = rope["original_max_position_embeddings"] / (2 * math.pi)
    first, last = (
        features / 2 * math.log(radians / turns, rope["rope_theta"])
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, features - 1)


def _scale(rope: Rope) -> float:
    """Stretched waves blur attention, and this sharpens it again."""
    if rope["rope_type"] not in ("longrope", "yarn"):
        return 1
    if given := rope.get("attention_factor"):
        return float(given)
    stretch = math.log(max(rope["factor"], 1))
    if rope["rope_type"] == "yarn":
        return 1 + 0.1 * stretch
    return math.sqrt(1 + stretch / math.log(rope["original_max_position_embeddings"]))
