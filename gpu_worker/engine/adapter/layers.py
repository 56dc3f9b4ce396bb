"""Gives a transformers model its weights, with its matrices in the backend's kernels."""

import re
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from itertools import count, takewhile
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

from gpu_worker.engine.backends.base import Backend, Matrix, Projection, Stack
from gpu_worker.engine.backends.quantization import Weight, concatenate, made_alike, to_dense
from gpu_worker.engine.config.families import Activation
from gpu_worker.engine.config.spec import AdaptedSpec
from gpu_worker.engine.models.matrices import MatrixReader
from gpu_worker.engine.models.weights import Weights
from gpu_worker.engine.options import Quantization

MULTIPLE = 16  # The CPU kernels need a multiple of this many inputs, so matrices are padded.
# `--quantize` rounds these to 8 bits at most, as it does any matrix with few outputs.
SENSITIVE = re.compile(r"(^|\.)(lm_head|gate|router)$|vis(ion|ual)|projector|connector")
FEW_OUTPUTS = 64
GATED_PARTS = ("gate_proj", "up_proj", "down_proj")


class WeightLoader:
    def __init__(
        self, spec: AdaptedSpec, weights: Weights, backend: Backend, quantize: Quantization = "none"
    ) -> None:
        self._weights, self._backend = weights, backend
        self._is_quantized = spec.quantization is not None
        self._matrices = MatrixReader(weights, backend.device, spec.quantization, quantize)
        self._tables: dict[str, PackedLinear] = {}
        self._loaded: dict[str, Tensor] = {}

    def load(self, model: Any, mlps: Mapping[str, Activation] | None = None) -> None:
        """Load every weight. Each of `mlps` names an MLP that is fused."""
        self._ties = _shared_weights(model, self._weights)
        for name, activation in (mlps or {}).items():
            self._load_mlp(name, model.get_submodule(name), activation)
        for name, module in model.named_modules():
            if _is_missing(module, "weight") and (
                _is_linear(module) or isinstance(module, nn.Embedding)
            ):
                self._load_matrix(name, module)
            elif is_experts(module):
                self._load_experts(name, module)
            self._load_small_weights(f"{name}." if name else "", module, model)

    def keep(self, tensor: Tensor) -> Tensor:
        """Copy a tensor out of its file, to where the activations are."""
        dtype = self._backend.activation_dtype if tensor.is_floating_point() else None
        return tensor.to(self._backend.device, dtype, copy=True)

    def _load_small_weights(self, prefix: str, module: nn.Module, model: Any) -> None:
        optional = model._keys_to_ignore_on_load_missing or ()
        for name, buffer in list(module.named_buffers(recurse=False)):
            is_stored = name not in module._non_persistent_buffers_set
            if is_stored and (
                prefix + name in self._weights
                or not any(re.search(pattern, prefix + name) for pattern in optional)
            ):
                buffer = self._take(prefix + name, buffer).to(buffer.dtype)
            # As in transformers, computed tables such as RoPE's stay in float32.
            kept = self.keep(buffer) if is_stored else buffer.to(self._backend.device)
            setattr(module, name, kept)
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.is_meta:
                self._load_parameter(prefix.removesuffix("."), module, name)

    def _load_parameter(self, owner: str, module: nn.Module, name: str) -> Tensor:
        full_name = f"{owner}.{name}" if owner else name
        if (stored := self._ties.get(full_name, full_name)) not in self._loaded:
            self._loaded[stored] = self.keep(self._take(stored, getattr(module, name)))
        _set_weight(module, name, self._loaded[stored])
        return self._loaded[stored]

    def _take(self, name: str, like: Tensor) -> Tensor:
        return self._weights.take(name, *like.shape)

    def _load_matrix(self, name: str, module: Any, activation: Activation | None = None) -> None:
        stored = self._ties.get(f"{name}.weight", f"{name}.weight").removesuffix(".weight")
        backend, shape, is_transposed = self._backend, shape_of(module), isinstance(module, Conv1D)
        bias = self._load_parameter(name, module, "bias") if _is_missing(module, "bias") else None
        forward: Projection
        if isinstance(module, nn.Embedding) or f"{stored}.weight" in self._ties.values():
            linear = self._load_table(stored, shape)
            forward = linear if bias is None else lambda x: linear(x).add_(bias)
        else:
            weight = self._read(stored, *module.weight.shape, is_transposed=is_transposed)
            matmul = (
                backend.matrix(weight) if bias is None else backend.biased(weight, bias, activation)
            )
            forward = linear = PackedLinear(matmul, shape, backend)
        _set_weight(module, "weight", PackedView(linear, is_transposed))
        if not isinstance(module, nn.Embedding):
            module.forward = forward

    def _load_table(self, stored: str, shape: tuple[int, ...]) -> "PackedLinear":
        if stored not in self._tables:
            weight = self._read(stored, *shape, is_sensitive=True)
            # The kernels look up rows in no quantised matrix but that of `--quantize int8`.
            matrix = self._backend.matrix(to_dense(weight) if self._is_quantized else weight)
            self._tables[stored] = PackedLinear(matrix, shape, self._backend, matrix)
        return self._tables[stored]

    def _load_mlp(self, name: str, module: Any, activation: Activation) -> None:
        """Let the first matmul apply the activation and any gate, which saves memory traffic."""
        *firsts, down = mlp_parts(module)
        first = module.get_submodule(firsts[0])
        if len(firsts) == 1:
            self._load_matrix(f"{name}.{firsts[0]}", first, activation)
            activated = first.forward
        else:
            weight = concatenate(
                [self._read(f"{name}.{part}", *shape_of(first)) for part in firsts]
            )
            gated = self._backend.gated(weight, activation)
            activated = PackedLinear(gated, shape_of(first), self._backend)
        for part in firsts:
            delattr(module, part)
        last = module.get_submodule(down)
        module.forward = lambda x: last.forward(activated(x))

    def _load_experts(self, name: str, module: Any) -> None:
        first = "gate_up_proj" if module.has_gate else "up_proj"
        ups, downs = (self._read_stack(name, module, part) for part in (first, "down_proj"))
        module.forward = partial(_mix_experts, module, first, ups, downs)

    def _read_stack(self, prefix: str, module: Any, part: str) -> Stack:
        name, like = f"{prefix}.{part}", module._parameters.pop(part)
        experts, width, depth = like.mT.shape if module.is_transposed else like.shape
        if parts := list(takewhile(partial(self._has_matrix, f"{name}.0"), count())):
            weights = [
                concatenate(
                    [self._read(f"{name}.{n}.{p}", width // len(parts), depth) for p in parts]
                )
                for n in range(experts)
            ]
        elif f"{name}_blocks" in self._weights:
            weights = list(self._matrices.read_mxfp4(name, experts, width, depth))
        else:
            stacked = self._take(name, like)
            each = stacked.mT if module.is_transposed else stacked
            weights = [self._matrices.of_tensor(name, _padded(one)).read() for one in each]
        stack = self._backend.stack(made_alike(weights))
        return lambda x, chosen: stack(_padded(x).contiguous(), chosen)

    def _has_matrix(self, prefix: str, index: int) -> bool:
        return self._matrices.has(f"{prefix}.{index}")

    def _read(
        self,
        name: str,
        rows: int,
        columns: int,
        *,
        is_sensitive: bool = False,
        is_transposed: bool = False,
    ) -> Weight:
        is_sensitive = is_sensitive or rows <= FEW_OUTPUTS or bool(SENSITIVE.search(name))
        if not (is_transposed or columns % MULTIPLE):
            return self._matrices.open(name, rows, columns, is_sensitive=is_sensitive).read()
        weight = self._weights.take(f"{name}.weight", rows, columns)
        weight = _padded(weight.T if is_transposed else weight)
        return self._matrices.of_tensor(name, weight, is_sensitive=is_sensitive).read()


class PackedLinear:
    """A backend's matmul, for inputs of any shape."""

    def __init__(
        self,
        matmul: Projection,
        shape: tuple[int, ...],
        backend: Backend,
        table: Matrix | None = None,
    ) -> None:
        self.width, self.depth = shape
        self.dtype, self.device = backend.activation_dtype, backend.device
        self._matmul, self.table = matmul, table

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.depth)
        if rows.dtype != self.dtype or self.depth % MULTIPLE or not rows.is_contiguous():
            rows = _padded(rows.to(self.dtype)).contiguous()
        result = self._matmul(rows).view(*x.shape[:-1], self.width)
        return result if x.dtype == self.dtype else result.to(x.dtype)

    @cached_property
    def dense(self) -> Tensor:
        """Recover the matrix, for the few models that compute with a layer's `weight` directly."""
        identity = torch.eye(self.depth + 1, self.depth, dtype=self.dtype, device=self.device)
        results = self(identity)
        return (results[:-1] - results[-1]).T


class PackedView(Tensor):
    """Stands for a weight that a backend has packed, and holds no values until it is used."""

    linear: PackedLinear
    is_transposed: bool
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, linear: PackedLinear, is_transposed: bool) -> "PackedView":
        shape = (linear.width, linear.depth)[:: -1 if is_transposed else 1]
        view: PackedView = Tensor._make_wrapper_subclass(
            cls, shape, dtype=linear.dtype, device=linear.device
        )
        view.linear, view.is_transposed = linear, is_transposed
        return view

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.ops.aten.embedding.default and (table := args[0].linear.table):
            ids, depth = args[1], args[0].linear.depth
            return table.rows(ids.flatten().int().contiguous())[:, :depth].view(*ids.shape, depth)
        args, kwargs = tree_map_only(cls, cls._unpacked, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _unpacked(self) -> Tensor:
        return self.linear.dense.T if self.is_transposed else self.linear.dense


def shape_of(linear: Any) -> tuple[int, ...]:
    """Return a layer's numbers of outputs and inputs. GPT-2's layers store them the other way."""
    return tuple(linear.weight.shape[:: -1 if isinstance(linear, Conv1D) else 1])


def mlp_parts(module: nn.Module) -> list[str]:
    """Return the names of a module's matrices in their order, if the kernels could fuse them."""
    linears: dict[str, Any] = {name: m for name, m in module.named_children() if _is_linear(m)}
    if len(linears) == 2 and next(iter(linears.values())).bias is not None:
        return list(linears)
    if linears.keys() != set(GATED_PARTS) or shape_of(linears["up_proj"])[0] % MULTIPLE:
        return []
    return [] if any(linears[n].bias is not None for n in GATED_PARTS[:2]) else list(GATED_PARTS)


def is_experts(module: nn.Module) -> bool:
    """Say whether the module is a stack of experts in the form that transformers' models share."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")


def _mix_experts(
    module: Any, first: str, ups: Stack, downs: Stack, x: Tensor, chosen: Tensor, shares: Tensor
) -> Tensor:
    """Do as transformers' experts do, with the model's own routing, activation and biases."""
    slots = (chosen := chosen.long().contiguous()).view(-1)
    inner = ups(x, chosen)
    if module.has_bias:
        inner += getattr(module, f"{first}_bias")[slots]
    results = downs(
        module._apply_gate(inner) if module.has_gate else module.act_fn(inner), slots[:, None]
    )
    if module.has_bias:
        results += module.down_proj_bias[slots]
    if getattr(module, "has_post_expert_norm", False):
        results = module._apply_post_expert_norm(results, slots)
    weighted: Tensor = shares.to(results.dtype).unsqueeze(1) @ results.unflatten(0, chosen.shape)
    return weighted.squeeze(1)


def _shared_weights(model: Any, weights: Weights) -> dict[str, str]:
    """Map each tied weight that is not stored to one that is. Two stored ones are both used."""

    def is_stored(name: str) -> bool:
        packed = (name.removesuffix("weight") + part for part in ("qweight", "weight_packed"))
        return name in weights or any(each in weights for each in packed)

    groups: dict[str, list[str]] = {}
    for target, source in model.all_tied_weights_keys.items():
        groups.setdefault(source, [source]).append(target)
    return {
        name: next(filter(is_stored, group), name)
        for group in groups.values()
        for name in group
        if not is_stored(name)
    }


def _is_linear(module: nn.Module) -> bool:
    is_plain = type(module).forward is nn.Linear.forward or type(module).__name__ == "FalconLinear"
    return is_plain or isinstance(module, Conv1D)


def _is_missing(module: nn.Module, name: str) -> bool:
    return isinstance(tensor := getattr(module, name, None), Tensor) and tensor.is_meta


def _set_weight(module: nn.Module, name: str, tensor: Tensor) -> None:
    # A Parameter would detach its tensor, and so unpack a PackedView.
    module._parameters[name] = tensor  # type: ignore[assignment]


def _padded(matrix: Tensor) -> Tensor:
    missing = -matrix.shape[-1] % MULTIPLE
    return F.pad(matrix, (0, missing)) if missing else matrix
