"""A PEFT LoRA adapter, which is merged into each of its base model's weights as that is read."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from gpu_worker.engine.config.lora import WEIGHTS_FILE, LoraSpec, is_lora_overlay, read_lora_spec
from gpu_worker.engine.errors import SetupError

# These are the tensors that peft saves for a module, after the module's own name.
PART = re.compile(
    r"base_model\.model\.(.+?)\.(?:base_layer\.)?"
    r"(weight|bias|lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]"
    r"|lora_magnitude_vector(?:\.weight)?)"
)
FACTORS = "lora_A.weight", "lora_B.weight"
TABLE_FACTORS = "lora_embedding_A", "lora_embedding_B"
# peft may save these beside a module that it has trained whole, whose own name has the result.
COPIES = (".modules_to_save.", ".original_module.")


@dataclass
class Update:
    """What an adapter does to one weight of its base model."""

    module: str
    spec: LoraSpec
    parts: dict[str, Tensor]
    rank: int
    # A GPT-2 layer has a row for each input, where others have a column.
    is_transposed: bool = False

    def __call__(self, weight: Tensor) -> Tensor:
        parts = self.parts
        # An adapter may have trained a whole module, which then replaces the base model's.
        weight = parts.get("weight", parts.get("bias", weight)).to(torch.float32, copy=True)
        if "lora_B.bias" in parts:
            return weight + self._scale * parts["lora_B.bias"]
        names = TABLE_FACTORS if (is_table := TABLE_FACTORS[0] in parts) else FACTORS
        if names[0] not in parts:
            return weight
        down, up = (parts[name].float() for name in names)
        matrix = weight.T if is_table or self.is_transposed else weight
        if matrix.shape != (len(up), down.shape[1]):
            raise SetupError(f"The adapter's {self.module} does not fit its base model's")
        matrix += self._scale * (up @ down)
        magnitudes = parts.get("lora_magnitude_vector", parts.get("lora_magnitude_vector.weight"))
        if magnitudes is not None:
            matrix *= magnitudes.float().view(-1, 1) / matrix.norm(dim=1, keepdim=True)
        return weight

    @property
    def _scale(self) -> float:
        patterns = self.spec.alpha_pattern.items()
        alphas = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", self.module))
        divisor = math.sqrt(self.rank) if self.spec.use_rslora else self.rank
        return next(alphas, self.spec.alpha) / divisor


def read_updates(folder: Path) -> Mapping[str, Update]:
    """Return the update of each weight by its name, or nothing if the folder has no adapter."""
    if not (is_lora_overlay(folder) and (spec := read_lora_spec(folder))):
        return {}
    modules: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in load_file(folder / WEIGHTS_FILE).items():
        if any(part in name for part in COPIES):
            continue
        if not (match := PART.fullmatch(name)):
            raise SetupError(f"The adapter has {name}, which Headrace cannot merge")
        modules[match[1]][match[2]] = tensor
    updates = {}
    for module, parts in modules.items():
        rank = len(parts.get(FACTORS[0], parts.get(TABLE_FACTORS[0], ())))
        if biases := {name: parts.pop(name) for name in list(parts) if name.endswith("bias")}:
            updates[f"{module}.bias"] = Update(module, spec, biases, rank)
        if parts:
            updates[f"{module}.weight"] = Update(module, spec, parts, rank)
    if not updates:
        raise SetupError("The adapter has no weights")
    return updates
