"""Reads a model's weights from safetensors files, sharded or not, and checks their shapes."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gpu_worker.engine.errors import SetupError

SINGLE_FILE = "model.safetensors"
# These weights may go unused: tables that are derived from the config, BERT's pooler, which no
# sentence embedding uses, and fixed scales for activations, which the engine finds for each token.
IGNORED_WEIGHTS = (
    "rotary_emb.inv_freq",
    "position_ids",
    "pooler.dense.weight",
    "pooler.dense.bias",
    *(".input_scale", ".input_zero_point", ".activation_scale"),
    *(".output_scale", ".output_zero_point", ".q_scale", ".k_scale", ".v_scale", ".kv_scale"),
    *(".q_zero_point", ".k_zero_point", ".v_zero_point"),
)
# Versions of transformers, and the classes that save a model, nest the decoder in different ways:
# `model.layers`, `layers`, `language_model.model.layers` and `model.language_model.layers`.
NESTING = r"^(?:model\.|language_model\.)*"
# Each pattern rewrites a stored name to the one that the models ask for.
RENAMINGS = (
    (re.compile(NESTING + r"(?=(embed_tokens|layers|norm)\.)"), "model."),
    (re.compile(NESTING + r"(?=lm_head\.)"), ""),
    (re.compile(r"^(bert|roberta)\."), ""),
    (re.compile(r"LayerNorm\.gamma$"), "LayerNorm.weight"),
    (re.compile(r"LayerNorm\.beta$"), "LayerNorm.bias"),
)
DECODER_PARTS = ("model.embed_tokens.", "model.layers.", "model.norm.", "lm_head.")
# A quantised matrix is stored as values under one of the first names, and some of the others.
PACKED_VALUES = re.compile(r"\.(qweight|weight_packed)$")
QUANTIZATION_PARTS = re.compile(r"\.(qzeros|scales|g_idx|weight_\w+)$")


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, *shape: int) -> Tensor:
        """Return a weight, which must have the shape, if one is given."""


class NamedWeights(ABC):
    """The names of a model's weights, each of which can be taken once.

    A clean exit from the `with` block raises SetupError if a weight was never taken, unless its
    name ends with one of IGNORED_WEIGHTS, or it is a quantised model's bias of zeros.
    """

    def __init__(self, stored_names: Iterable[str], prefix: str = "") -> None:
        """If `prefix` names the decoder's module, leave out the weights of other modules."""
        self._stored_names: dict[str, str] = {}
        for stored in stored_names:
            name = stored
            for pattern, replacement in RENAMINGS:
                name = pattern.sub(replacement, name)
            if name in self._stored_names:
                raise SetupError(f"The model has both {self._stored_names[name]} and {stored}")
            if prefix in stored or name.startswith(DECODER_PARTS):
                self._stored_names[name] = stored
        self._is_quantized = any(map(PACKED_VALUES.search, self._stored_names))

    @abstractmethod
    def take(self, name: str, *shape: int) -> Tensor: ...

    def __contains__(self, name: str) -> bool:
        return name in self._stored_names

    def _take_name(self, name: str) -> str:
        if name not in self._stored_names:
            if any(PACKED_VALUES.sub(".weight", each) == name for each in self._stored_names):
                raise SetupError(
                    "The weights are quantised, and config.json has no quantization_config. If "
                    'there is a quantize_config.json, copy it there, with "quant_method": "gptq"'
                )
            raise SetupError(f"The model folder has no weight named {name}")
        return self._stored_names.pop(name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            unused = [s for name, s in [*self._stored_names.items()] if not self._is_spare(name)]
            if unused:
                raise SetupError(
                    f"The model has no use for {len(unused)} weights, such as {unused[0]}"
                )

    def _is_spare(self, name: str) -> bool:
        if self._is_quantized and name.endswith(".bias"):
            # AutoGPTQ gives every matrix a bias, whether or not the model has one.
            return not self.take(name).any()
        return name.endswith(IGNORED_WEIGHTS)


class PlaceholderWeights(NamedWeights):
    """Zeros in place of the weights, to check their names before their files are downloaded."""

    def __init__(self, stored_names: Iterable[str], prefix: str, *, is_quantized: bool) -> None:
        if is_quantized:
            renamed = (PACKED_VALUES.sub(".weight", name) for name in stored_names)
            stored_names = (name for name in renamed if not QUANTIZATION_PARTS.search(name))
        super().__init__(stored_names, prefix)
        self._is_quantized = is_quantized

    def take(self, name: str, *shape: int) -> Tensor:
        self._take_name(name)
        return torch.zeros(shape)


class SafetensorsWeights(NamedWeights):
    def __init__(
        self, folder: Path, prefix: str = "", on_progress: Callable[[], None] = lambda: None
    ) -> None:
        self._on_progress = on_progress
        # Each file is opened once. It stays mapped until all its weights are taken and freed.
        self._files: dict[str, Any] = {}
        shards = sorted(set(read_index(folder).values())) or [SINGLE_FILE]
        others = [file.name for file in folder.glob("*.safetensors")]
        if shards == [SINGLE_FILE] and len(others) == 1 and others != shards:
            raise SetupError(
                f"{folder} has no {SINGLE_FILE}. If {others[0]} is the whole model, rename it"
            )
        with _explain_unreadable(folder):
            for shard in shards:
                file = safe_open(folder / shard, "pt")
                self._files |= dict.fromkeys(file.keys(), file)
        super().__init__(self._files, prefix)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            super().__exit__(error_type)
        finally:
            self._files.clear()

    def take(self, name: str, *shape: int) -> Tensor:
        stored = self._take_name(name)
        weight: Tensor = self._files.pop(stored).get_tensor(stored)
        if shape and weight.shape != shape:
            raise SetupError(
                f"{stored} is {list(weight.shape)}, and config.json says {list(shape)}"
            )
        self._on_progress()
        return weight


def read_index(folder: Path) -> dict[str, str]:
    """Return the shard of each weight, or nothing if the weights are in a single file.

    As in transformers, the single file wins over an index that an earlier save left behind.
    """
    index = folder / f"{SINGLE_FILE}.index.json"
    if (folder / SINGLE_FILE).exists() or not index.exists():
        return {}
    with _explain_unreadable(folder):
        return dict(json.loads(index.read_bytes())["weight_map"])


@contextmanager
def _explain_unreadable(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise SetupError(f"Cannot read safetensors weights in {folder}: {error}") from error
