"""Reads a model's weights from safetensors files, sharded or not, and checks their shapes."""

import json
from pathlib import Path
from typing import Protocol, Self

from safetensors import SafetensorError, safe_open
from torch import Tensor

from gpu_worker.engine.errors import SetupError

# These weights may go unused: tables that are derived from the config, and BERT's pooler, which no
# sentence embedding uses.
IGNORED_WEIGHTS = (
    "rotary_emb.inv_freq",
    "position_ids",
    "pooler.dense.weight",
    "pooler.dense.bias",
)


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, *shape: int) -> Tensor: ...


class SafetensorsWeights:
    """A model folder's weights, each of which can be taken once.

    A clean exit from the `with` block raises SetupError if a weight under `prefix` was never
    taken, unless its name ends with one of IGNORED_WEIGHTS.
    """

    def __init__(self, folder: Path, prefix: str = "") -> None:
        """Keep only the weights whose names start with `prefix`, and strip it from their names."""
        self._prefix = prefix
        index = folder / "model.safetensors.index.json"
        self._files: dict[str, Path] = {}
        try:
            shards = ["model.safetensors"]
            if index.exists():
                shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            for shard in shards:
                with safe_open(folder / shard, "pt") as file:
                    names = (n.removeprefix(prefix) for n in file.keys() if n.startswith(prefix))  # noqa: SIM118
                    self._files |= dict.fromkeys(names, folder / shard)
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise SetupError(f"Cannot read safetensors weights in {folder}: {error}") from error

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._files:
            raise SetupError(f"The model folder has no weight named {name}")
        # Reopen the file for each weight, so that its memory is unmapped when the tensor is freed.
        with safe_open(self._files.pop(name), "pt") as file:
            weight: Tensor = file.get_tensor(self._prefix + name)
        if weight.shape != shape:
            raise SetupError(f"{name} is {list(weight.shape)}, and config.json says {list(shape)}")
        return weight

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        unused = [name for name in self._files if not name.endswith(IGNORED_WEIGHTS)]
        if unused and error_type is None:
            raise SetupError(f"The model has no use for {len(unused)} weights, such as {unused[0]}")
