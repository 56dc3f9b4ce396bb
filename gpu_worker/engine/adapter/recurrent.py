"""Runs the modules that keep a recurrent state, such as Mamba's and Qwen3.5's, on a packed step.

The gated delta rule has a kernel that takes the whole step. Any other such module is called once
for all decodes and once for each prefill, with those sequences' states in a transformers cache.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache

from gpu_worker.engine.adapter.layers import MULTIPLE
from gpu_worker.engine.backends.base import Backend, DeltaInput, DeltaStates
from gpu_worker.engine.backends.host_memory import zeros_on
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.core.states import NO_STATE
from gpu_worker.engine.hardware.transfer import indices, upload

CACHE_NAMES = ("cache", "cache_params", "past_key_values")
GATED_DELTA_NETS = ("Qwen3NextGatedDeltaNet", "Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")


class StatePlace(NamedTuple):
    """Where a transformers cache keeps a state."""

    layer: int
    kind: str  # This is "conv" or "recurrent".
    number: int


@dataclass(frozen=True)
class RecurrentCall:
    module: str
    shapes: dict[StatePlace, tuple[int, ...]]


def cache_parameter(module: nn.Module) -> str | None:
    parameters = inspect.signature(type(module).forward).parameters
    return next((name for name in CACHE_NAMES if name in parameters), None)


@contextmanager
def tracing_states(model: nn.Module, cache: Any) -> Iterator[list[RecurrentCall]]:
    """List the calls that start a state in the cache. The innermost module of each ends first."""
    calls: list[RecurrentCall] = []
    seen: set[StatePlace] = set()

    def note(name: str, *_: Any) -> None:
        shapes = {
            place: tuple(state.shape[1:])
            for index, layer in enumerate(cache.layers)
            for kind in ("conv", "recurrent")
            for number, state in getattr(layer, f"{kind}_states", {}).items()
            if state is not None and (place := StatePlace(index, kind, number)) not in seen
        }
        if shapes:
            seen.update(shapes)
            calls.append(RecurrentCall(name, shapes))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if cache_parameter(module):
                hooks.callback(module.register_forward_hook(partial(note, name)).remove)
        yield calls


class RecurrentLayers:
    def __init__(
        self, model: Any, calls: Sequence[RecurrentCall], backend: Backend, *, is_stepwise: bool
    ) -> None:
        """`is_stepwise` is for modules that can go on from a state only by one token at a time."""
        self._backend = backend
        self._layers: list[GatedDeltaLayer | CachedLayer] = []
        cache = DynamicCache(config=model.config) if calls else None
        for call in calls:
            module = model.get_submodule(call.module)
            if GatedDeltaLayer.suits(module):
                self._layers.append(GatedDeltaLayer(module, backend))
            else:
                self._layers.append(CachedLayer(module, call, cache, is_stepwise=is_stepwise))
            module.forward = self._run_next
        self.state_bytes = sum(4 * math.prod(s) for layer in self._layers for s in layer.shapes)

    def allocate(self, num_slots: int) -> Callable[[StepInput], None]:
        """Return a function that must be called before each step's forward pass."""
        zeros = partial(zeros_on, self._backend.device, dtype=torch.float32)
        states = [[zeros((num_slots, *shape)) for shape in each.shapes] for each in self._layers]

        def prepare(step: StepInput) -> None:
            if states and step.state_copies:
                _copy_slots([state for own in states for state in own], step)
            self._remaining = (
                partial(layer, own, step) for layer, own in zip(self._layers, states, strict=True)
            )

        return prepare

    def _run_next(self, *args: Any, **kwargs: Any) -> Any:
        return next(self._remaining)(*args, **kwargs)


def _copy_slots(states: list[Tensor], step: StepInput) -> None:
    copies = {target: source for target, source in step.state_copies.items() if source != NO_STATE}
    targets, sources = indices(copies, states[0]), indices(copies.values(), states[0])
    fresh = indices(step.state_copies.keys() - copies.keys(), states[0])
    for state in states:
        state.index_copy_(0, targets, state.index_select(0, sources)).index_fill_(0, fresh, 0)


class GatedDeltaLayer:
    def __init__(self, module: Any, backend: Backend) -> None:
        self._module, self._backend = module, backend
        self._taps = module.conv1d.weight.squeeze(1).T.float().contiguous()
        self._log_decays = -module.A_log.float().exp()
        heads = module.num_v_heads, module.head_k_dim, module.head_v_dim
        self.shapes = [(len(self._taps) - 1, module.conv_dim), heads]

    @staticmethod
    def suits(module: Any) -> bool:
        return (
            type(module).__name__ in GATED_DELTA_NETS
            and module.activation == "silu"
            and not (module.head_k_dim % MULTIPLE or module.head_v_dim % MULTIPLE)
        )

    def __call__(
        self, states: list[Tensor], step: StepInput, hidden_states: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        module, x = self._module, hidden_states
        if hasattr(module, "in_proj_qkvz"):
            projected = module.in_proj_qkvz(x), module.in_proj_ba(x)
            *parts, gate, rates, steps = module.fix_query_key_value_ordering(*projected)
            mixed = torch.cat([part.flatten(2) for part in parts], -1)
        else:
            mixed, gate = module.in_proj_qkv(x), module.in_proj_z(x)
            rates, steps = module.in_proj_b(x), module.in_proj_a(x)
        decays = (self._log_decays * F.softplus(steps[0].float() + module.dt_bias)).exp_()
        rows = DeltaInput(mixed[0], decays.contiguous(), rates[0].float().sigmoid().contiguous())
        results = self._backend.gated_delta(rows, self._taps, DeltaStates(*states), step)
        size = module.head_v_dim
        gated = module.norm(results.view(-1, size), gate.reshape(-1, size))
        projected_back: Tensor = module.out_proj(gated.view(1, len(results), -1))
        return projected_back


class CachedLayer:
    def __init__(self, module: Any, call: RecurrentCall, cache: Any, *, is_stepwise: bool) -> None:
        self._forward = partial(type(module).forward, module)
        self._signature = inspect.signature(type(module).forward.__get__(module))
        self._cache, self._cache_name = cache, cache_parameter(module) or ""
        self._places, self.shapes = list(call.shapes), list(call.shapes.values())
        self._is_stepwise = is_stepwise

    def __call__(self, states: list[Tensor], step: StepInput, *args: Any, **kwargs: Any) -> Any:
        given = {self._cache_name if k in CACHE_NAMES else k: v for k, v in kwargs.items()}
        arguments = self._signature.bind(*args, **given)
        arguments.apply_defaults()
        arguments.arguments[self._cache_name] = self._cache
        first = next(iter(arguments.arguments))
        x, rows = arguments.arguments[first], len(step.token_ids)
        # Each argument with an entry for every row is cut up as the first is.
        by_row = {
            name: value
            for name, value in arguments.arguments.items()
            if isinstance(value, Tensor) and value.shape[:2] == (1, rows)
        }
        slots, results = upload(step.state_slots, x.device).long(), []
        for sequences, span in self._runs(step):
            own = slots[sequences]
            for name, value in by_row.items():
                arguments.arguments[name] = value[0, span].unflatten(0, (len(own), -1))
            self._load([state[own] for state in states], x.dtype)
            results.append(self._forward(*arguments.args, **arguments.kwargs))
            for place, state in zip(self._places, states, strict=True):
                state[own] = self._held(place).pop(place.number).float()
        return _joined(results)

    def _runs(self, step: StepInput) -> Iterator[tuple[slice, slice]]:
        """Yield the sequences of each call, and their rows."""
        if decodes := step.num_decodes:
            yield slice(decodes), slice(decodes)
        prefills = pairwise(step.query_starts[decodes:].tolist())
        for index, (start, end) in enumerate(prefills, decodes):
            is_fresh = step.context_lengths[index] == end - start
            size = 1 if self._is_stepwise and not is_fresh else end - start
            for first in range(start, end, size):
                yield slice(index, index + 1), slice(first, first + size)

    def _load(self, states: list[Tensor], dtype: torch.dtype) -> None:
        """Put states in the cache. A new sequence has zeros, which are the same as no state."""
        for place, state in zip(self._places, states, strict=True):
            layer, is_conv = self._cache.layers[place.layer], place.kind == "conv"
            self._held(place)[place.number] = state.to(dtype) if is_conv else state
            getattr(layer, f"is_{place.kind}_states_initialized")[place.number] = True
            layer.has_previous_state[place.number] = True
            if is_conv:
                layer.conv_kernel_size[place.number] = state.shape[-1]

    def _held(self, place: StatePlace) -> dict[int, Tensor]:
        held: dict[int, Tensor] = getattr(self._cache.layers[place.layer], f"{place.kind}_states")
        return held


def _joined(results: list[Any]) -> Any:
    """Join the results of several calls, as if one call had been given all their rows."""
    if isinstance(results[0], tuple):
        return tuple(_joined(list(each)) for each in zip(*results, strict=True))
    if results[0] is None:
        return None
    return torch.cat([result.flatten(0, 1) for result in results]).unsqueeze(0)
