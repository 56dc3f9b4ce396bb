"""Tables for rotary position embeddings (RoPE).

The kernels rotate feature i of a head together with feature i + head_dim / 2.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.engine.config.spec import Rope


def rotary_table(rope: Rope | None, head_dim: int, length: int) -> Tensor:
    """Return a float32 [position, head_dim] table. Each row holds cosines and then sines."""
    frequencies = (
        _frequencies(rope, _count_rotated(rope, head_dim), length) if rope else torch.zeros(0)
    )
    angles = torch.outer(torch.arange(length, dtype=torch.float32), frequencies)
    scale = _attention_factor(rope) if rope else 1
    unrotated = (0, head_dim // 2 - len(frequencies))
    cosines = F.pad(angles.cos() * scale, unrotated, value=1)
    sines = F.pad(angles.sin() * scale, unrotated)
    return torch.cat([cosines, sines], dim=-1)


def partial_rope_order(rope: Rope | None, head_dim: int, width: int) -> Tensor | slice:
    """Return the order for the outputs of a query or key projection, if the RoPE is partial.

    Each rotated feature moves to half a head from its partner, where the kernels expect it. The
    other features move to where the table's angle is zero. An attention score is a sum over a
    head's features, so reordering queries and keys alike does not change the score.
    """
    if not rope or (rotated := _count_rotated(rope, head_dim)) == head_dim:
        return slice(None)
    parts = torch.arange(head_dim).tensor_split([rotated])
    order = torch.cat([part.view(2, -1) for part in parts], dim=1).flatten()
    return torch.arange(width).view(-1, head_dim)[:, order].flatten()


def _count_rotated(rope: Rope, head_dim: int) -> int:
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
    # Low frequencies are scaled down, high frequencies are kept, and those between are blended.
    return torch.lerp(frequencies / rope["factor"], frequencies, kept.clamp(0, 1))


def _yarn_band(rope: Rope, features: int) -> tuple[float, float]:
    """Return the indices of the first and last feature pairs whose frequencies YaRN blends.

    These pairs rotate about `beta_fast` and `beta_slow` times over the model's original context.
    """
    radians = rope["original_max_position_embeddings"] / (2 * math.pi)
    first, last = (
        features / 2 * math.log(radians / rotations, rope["rope_theta"])
        for rotations in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, features - 1)


def _attention_factor(rope: Rope) -> float:
    """Return the scale of RoPE's cosines and sines. YaRN and LongRoPE sharpen attention with it."""
    if rope["rope_type"] not in ("longrope", "yarn"):
        return 1
    if given := rope.get("attention_factor"):
        return float(given)
    stretch = math.log(max(rope["factor"], 1))
    if rope["rope_type"] == "yarn":
        # `attn_factor` comes from YaRN's own code. vLLM applies it, and transformers does not.
        return (1 + 0.1 * stretch) * float(rope.get("attn_factor", 1))
    return math.sqrt(1 + stretch / math.log(rope["original_max_position_embeddings"]))
