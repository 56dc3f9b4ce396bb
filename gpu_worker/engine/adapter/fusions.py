"""Finds modules that compute just what one of the backend's kernels does, by trying them.

A class's name or attributes cannot tell, since models differ in offsets, clamps and the like.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gpu_worker.engine.adapter.layers import MULTIPLE, mlp_parts, shape_of
from gpu_worker.engine.backends.base import Backend, Norm, Projection
from gpu_worker.engine.backends.reference import ACTIVATIONS
from gpu_worker.engine.config.families import Activation

# Small inputs show a norm's epsilon, and large ones show a clamp.
SCALES = torch.tensor([1e-4, 1e-2, 1, 1000]).unsqueeze(1)
# The exact GELU differs from its approximation by more than this.
TOLERANCE = 1e-5
FUSED_ACTIVATIONS: tuple[Activation, ...] = ("silu", "gelu")


def find_mlps(model: nn.Module) -> dict[str, Activation]:
    """Return the activation of each module that is a plain MLP. The model is in float32."""
    found = {}
    for name, module in model.named_modules():
        # An MLP that takes anything more, such as a residual, is left alone.
        if (parts := mlp_parts(module)) and len(inspect.signature(module.forward).parameters) == 1:
            *firsts, down = (module.get_submodule(part) for part in parts)
            x = _probe_rows(shape_of(firsts[0])[1])
            for activation in FUSED_ACTIVATIONS:
                if _gives(module, x, partial(_plain_mlp, x, activation, down, *firsts)):
                    found[name] = activation
    return found


def _plain_mlp(
    x: Tensor,
    activation: Activation,
    down: Projection,
    first: Projection,
    up: Projection | None = None,
) -> Tensor:
    inner = ACTIVATIONS[activation](first(x))
    return down(inner * up(x) if up else inner)


def fuse_norms(model: nn.Module, backend: Backend) -> None:
    """Run each plain RMS norm in the backend's kernel, which makes one pass in place of six."""
    for module in model.modules():
        weight, names = getattr(module, "weight", None), ("variance_epsilon", "eps")
        epsilon = next((getattr(module, name) for name in names if hasattr(module, name)), None)
        if not (isinstance(epsilon, float) and isinstance(weight, Tensor) and weight.dim() == 1):
            continue
        if len(weight) % MULTIPLE or "RMSNorm" not in type(module).__name__:
            continue
        x = _probe_rows(len(weight)).to(weight.device)
        unit = x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()
        for factors in (weight.float(), weight.float() + 1):
            if _gives(module, x, partial(torch.mul, unit, factors)):
                norm = backend.norm(factors, epsilon)
                module.forward = partial(_normalize, norm, weight, module.forward)
                break


def _normalize(
    norm: Norm, weight: Tensor, own: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    if args or kwargs or x.dtype != weight.dtype or x.shape[-1] != len(weight):
        return own(x, *args, **kwargs)
    return norm(x.reshape(-1, x.shape[-1]).contiguous(), None).view(x.shape)


def _probe_rows(width: int) -> Tensor:
    noise = torch.randn(1, len(SCALES), width, generator=torch.Generator().manual_seed(0))
    return (noise + 0.5) * SCALES


def _gives(module: nn.Module, x: Tensor, expect: Callable[[], Tensor]) -> bool:
    try:
        actual, expected = module(x), expect()
        return bool(((actual - expected).norm(dim=-1) <= TOLERANCE * expected.norm(dim=-1)).all())
    except Exception:
        return False  # The module takes other inputs, or returns something else.
