"""A checkpoint's weights under the names of the modules that transformers builds for it."""

import copy
import logging
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

from torch import Tensor, nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.models.lora import Update
from gpu_worker.engine.models.weights import IGNORED_WEIGHTS, NamedWeights, Progress, StoredTensor

log = logging.getLogger(__name__)

# A quantised matrix is stored in parts, which are renamed as the dense matrix would be.
MODULE_PART = re.compile(r"(.+\.)(qweight|qzeros|scales|g_idx|weight_\w+)")
STACK_PART = re.compile(r"(.+_proj)(_blocks|_scales)")
STACKING = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])


class ModuleWeights(NamedWeights):
    """transformers says how each stored tensor is renamed or converted. None is read before use.

    Experts that are stored one by one are not stacked, which would copy them. The nth expert of the
    stack `name` has the matrices `name.n.0` and, if its gate is stored apart, `name.n.1`.
    """

    def __init__(
        self,
        model: Any,
        tensors: Mapping[str, StoredTensor],
        *,
        is_quantized: bool,
        on_progress: Progress = lambda: None,
    ) -> None:
        self._model, self._wanted = model, model.state_dict()
        steps = get_model_conversion_mapping(model)
        self._renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
        self._converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
        self._has_parts = is_quantized
        self._experts: defaultdict[tuple[str, str], dict[str, int]] = defaultdict(dict)
        named: dict[str, StoredTensor] = {}
        conversions: dict[str, Conversion] = {}
        for stored in sorted(tensors, key=loading.dot_natural_key):
            name, pattern = self._place(stored)
            if pattern is None:
                named[name] = tensors[stored]
                continue
            if name not in conversions:
                conversions[name] = Conversion(model, self._converter_of(pattern), name)
                named |= conversions[name].results(tensors[stored])
            conversions[name].add(pattern, tensors[stored])
        super().__init__(named, on_progress)
        self._is_quantized = is_quantized
        self.tied = dict(model.all_tied_weights_keys)

    def rename(self, stored: str) -> str:
        name, pattern = self._place(stored)
        return name if pattern is None else stored

    def merge(self, updates: Mapping[str, Update]) -> Self:
        modules, placed = dict(self._model.named_modules()), {}
        for stored, update in updates.items():
            if (name := self.rename(stored)) not in self._wanted and stored.startswith("model."):
                # An adapter may have been trained on a vision model's text model alone.
                decoder = next(n for n in modules if modules[n] is self._model.get_decoder())
                name = decoder + stored.removeprefix("model")
            # peft's `fan_in_fan_out` cannot say this, because it has one value for all modules.
            is_transposed = isinstance(modules.get(name.rpartition(".")[0]), Conv1D)
            placed[name if name in self._wanted else stored] = replace(
                update, is_transposed=is_transposed
            )
        return super().merge(placed)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Refuse a spare part of a matrix, such as a bias. Other modules may be for training."""
        ignored = self._model._keys_to_ignore_on_load_unexpected or ()
        modules = dict(self._model.named_modules())
        spare = [
            name
            for name in self.untaken
            if not (name.endswith(IGNORED_WEIGHTS) or any(re.search(p, name) for p in ignored))
        ]
        for name in spare if error_type is None else ():
            is_in_matrix = isinstance(modules.get(name.rpartition(".")[0]), nn.Linear)
            if (is_in_matrix or name in self._wanted) and not self._is_spare(name):
                raise SetupError(f"The model has no use for the weight {name}")
        if spare and error_type is None:
            log.info("The model does not use %d weights, such as %s", len(spare), spare[0])
        self.close()

    def _place(self, stored: str) -> tuple[str, str | None]:
        """Return a tensor's name in the model, and the pattern of its converter if it needs one."""
        dense, part = stored, ""
        if self._has_parts and (match := MODULE_PART.fullmatch(stored)):
            dense, part = f"{match[1]}weight", match[2]
        elif self._has_parts and (match := STACK_PART.fullmatch(stored)):
            return self._place(match[1])[0] + match[2], None
        prefix, wanted = self._model.base_model_prefix, self._wanted
        name, pattern = loading.rename_source_key(
            dense, self._renamings, self._converters, prefix, wanted
        )
        if name not in wanted:
            name, pattern = loading.rename_source_key(dense, [], [], prefix, wanted)
        if pattern is not None and self._is_expert(name, converter := self._converter_of(pattern)):
            seen = self._experts[name, pattern]
            expert = seen.setdefault(dense.rpartition("experts.")[2], len(seen))
            name = f"{name}.{expert}.{converter.source_patterns.index(pattern)}.weight"
            pattern = None
        if part and pattern is not None:
            raise SetupError(f"{stored} is quantised in a layout that transformers must convert")
        return name.removesuffix("weight") + part if part else name, pattern

    def _converter_of(self, pattern: str) -> Any:
        return next(each for each in self._converters if pattern in each.source_patterns)

    def _is_expert(self, name: str, converter: Any) -> bool:
        owner = self._model.get_submodule(name.rpartition(".")[0])
        operations = [type(operation).__name__ for operation in converter.operations]
        is_stacking = operations in STACKING and name.endswith("_proj")
        return is_stacking and getattr(owner, "is_transposed", True) is False


class Conversion:
    """Stored tensors that transformers joins, splits or reorders when a result is first taken."""

    def __init__(self, model: Any, converter: Any, name: str) -> None:
        self._model, self._converter, self._name = model, copy.deepcopy(converter), name
        self._converted: dict[str, Any] | None = None

    def add(self, pattern: str, tensor: StoredTensor) -> None:
        self._converter.add_tensor(self._name, tensor.name, pattern, tensor.read)

    def results(self, first: StoredTensor) -> dict[str, StoredTensor]:
        targets = self._converter.target_patterns
        names = (self._name.replace(targets[0], target) for target in targets)
        return {n: StoredTensor(first.name, first.read and partial(self._take, n)) for n in names}

    def _take(self, name: str) -> Tensor:
        if self._converted is None:
            model = self._model
            self._converted = self._converter.convert(self._name, model=model, config=model.config)
        result = self._converted.pop(name)
        tensor: Tensor = result[0] if isinstance(result, list) else result
        return tensor
