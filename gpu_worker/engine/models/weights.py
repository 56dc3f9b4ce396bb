"""Weights in safetensors files, sharded or not. Every one must be used."""

import json
from pathlib import Path
from typing import Protocol, Self

from safetensors import SafetensorError, safe_open
from torch import Tensor

from gpu_worker.engine.errors import SetupError

# Tables that follow from the config, and a layer of BERT's that no sentence embedding uses.
NEEDLESS = ("rotary_emb.inv_freq", "position_ids", "pooler.dense.weight", "pooler.dense.bias")


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, *shape: int) -> Tensor: ...


class SafetensorsWeights:
    """A context manager: leaving it with weights not taken is an error."""

    def __init__(self, folder: Path, prefix: str = "") -> None:
        """Only weights with that prefix count, and they are named without it."""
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
            raise SetupError(f"The checkpoint has no weight named {name}")
        # Opened anew each time, so that the file's pages are unmapped along with the tensor.
        with safe_open(self._files.pop(name), "pt") as file:
            weight: Tensor = file.get_tensor(self._prefix + name)
        if weight.shape != shape:
            raise SetupError(f"{name} is {list(weight.shape)}, and config.json says {list(shape)}")
        return weight

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        unused = [name for name in self._files if not name.endswith(NEEDLESS)]
        if unused and error_type is None:
            raise SetupError(f"The model has no use for {len(unused)} weights, such as {unused[0]}")
