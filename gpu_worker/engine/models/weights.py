"""Reads a model's weights from safetensors files, sharded or not, and checks their shapes."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple, Protocol, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.models.lora import Update, read_updates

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
    (re.compile(r"\.block_sparse_moe\."), ".mlp."),
    (re.compile(r"(?<=\d\.)w1(?=\.)"), "gate_proj"),
    (re.compile(r"(?<=\d\.)w3(?=\.)"), "up_proj"),
    (re.compile(r"(?<=\d\.)w2(?=\.)"), "down_proj"),
    (re.compile(r"LayerNorm\.gamma$"), "LayerNorm.weight"),
    (re.compile(r"LayerNorm\.beta$"), "LayerNorm.bias"),
)
DECODER_PARTS = ("model.embed_tokens.", "model.layers.", "model.norm.", "lm_head.")
HEAD_WEIGHT = re.compile(r"[^.]+\.[^.]+")  # A head, such as `score`, lies in no other module.
# A quantised matrix is stored as values under one of the first names, and some of the others.
PACKED_VALUES = re.compile(r"\.(qweight|weight_packed)$")
QUANTIZATION_PARTS = re.compile(r"\.(qzeros|scales|g_idx|weight_\w+)$|_proj_scales$")


Progress = Callable[[], None]  # This is called for each weight that has been read.


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, *shape: int) -> Tensor:
        """Return a weight, which must have the shape, if one is given."""


class StoredTensor(NamedTuple):
    name: str
    # This is None if only the index of the weights has been downloaded.
    read: Callable[[], Tensor] | None = None


class NamedWeights(ABC):
    """A model's weights under the names that it asks for, each of which can be taken once."""

    # This maps each weight that may be left out to the weight that it then equals.
    tied: Mapping[str, str] = MappingProxyType({})

    def __init__(self, tensors: dict[str, StoredTensor], on_progress: Progress) -> None:
        self._tensors, self._on_progress = tensors, on_progress
        self._updates: dict[str, Update] = {}
        self._is_quantized = any(map(PACKED_VALUES.search, tensors))

    @abstractmethod
    def rename(self, stored: str) -> str:
        """Return the name under which the model asks for a stored weight."""

    @property
    def untaken(self) -> list[str]:
        return list(self._tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def merge(self, updates: Mapping[str, Update]) -> Self:
        """Apply an adapter's updates to the weights as they are taken."""
        self._updates = {self.rename(name): update for name, update in updates.items()}
        for pair in self.tied.items():
            # An adapter changes one of two tied weights without the other, so they become two.
            if self._updates.keys() & set(pair) and (both := self._tensors.keys() & set(pair)):
                self._tensors = dict.fromkeys(pair, self._tensors[min(both)]) | self._tensors
        if unknown := self._updates.keys() - self._tensors.keys():
            raise SetupError(f"The adapter changes {min(unknown)}, which its base model lacks")
        return self

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._tensors:
            if any(PACKED_VALUES.sub(".weight", each) == name for each in self._tensors):
                raise SetupError(
                    "The weights are quantised, and config.json has no quantization_config. If "
                    'there is a quantize_config.json, copy it there, with "quant_method": "gptq"'
                )
            raise SetupError(f"The model folder has no weight named {name}")
        stored, read = self._tensors.pop(name)
        if read is None:
            return torch.zeros(()).expand(shape)
        weight = self._updates.pop(name)(read()) if name in self._updates else read()
        if shape and weight.shape != shape:
            raise SetupError(
                f"{stored} is {list(weight.shape)}, and config.json says {list(shape)}"
            )
        self._on_progress()
        return weight

    def close(self) -> None:
        """Let go of the files. Each stays mapped until all its weights are freed."""
        self._tensors.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Raise SetupError if a weight that matters was never taken."""
        try:
            names = {name: tensor.name for name, tensor in self._tensors.items()}
            unused = [] if error_type else [names[n] for n in names if not self._is_spare(n)]
        finally:
            self.close()
        if unused:
            raise SetupError(f"The model has no use for {len(unused)} weights, such as {unused[0]}")

    def _is_spare(self, name: str) -> bool:
        if self._is_quantized and name.endswith(".bias"):
            # AutoGPTQ gives every matrix a bias, whether or not the model has one.
            return not self.take(name).any()
        return name.endswith(IGNORED_WEIGHTS)


class FamilyWeights(NamedWeights):
    """The weights of a model whose layers are the engine's own."""

    def __init__(
        self,
        tensors: Mapping[str, StoredTensor],
        prefix: str = "",
        on_progress: Progress = lambda: None,
    ) -> None:
        """If `prefix` names the decoder's module, leave out the weights of other modules."""
        self._prefix, named = prefix, dict[str, StoredTensor]()
        for stored, tensor in tensors.items():
            if (name := self.rename(stored)) in named:
                raise SetupError(f"The model has both {named[name].name} and {stored}")
            if self._is_own(stored):
                named[name] = tensor
        super().__init__(named, on_progress)

    def rename(self, stored: str) -> str:
        for pattern, replacement in RENAMINGS:
            stored = pattern.sub(replacement, stored)
        return stored

    def merge(self, updates: Mapping[str, Update]) -> Self:
        if "model.embed_tokens.weight" in self or "lm_head.weight" in self:
            self.tied = {"lm_head.weight": "model.embed_tokens.weight"}
        # Updates to a vision tower are left out. A new head is kept, so that it is refused.
        own = {
            n: each for n, each in updates.items() if self._is_own(n) or HEAD_WEIGHT.fullmatch(n)
        }
        return super().merge(own)

    def _is_own(self, stored: str) -> bool:
        return self._prefix in stored or self.rename(stored).startswith(DECODER_PARTS)


class PlaceholderWeights(FamilyWeights):
    """Zeros in place of the weights, to check their names before their files are downloaded."""

    def __init__(self, stored_names: Iterable[str], prefix: str, *, is_quantized: bool) -> None:
        super().__init__(placeholders(stored_names, is_quantized=is_quantized), prefix)
        self._is_quantized = is_quantized


class SafetensorsWeights(FamilyWeights):
    def __init__(
        self, folder: Path, prefix: str = "", on_progress: Progress = lambda: None
    ) -> None:
        super().__init__(open_tensors(folder), prefix, on_progress)
        self.merge(read_updates(folder))


def placeholders(stored_names: Iterable[str], *, is_quantized: bool) -> dict[str, StoredTensor]:
    """Return tensors that have only a name. A quantised matrix's parts become one dense weight."""
    if is_quantized:
        renamed = (PACKED_VALUES.sub(".weight", n).removesuffix("_blocks") for n in stored_names)
        stored_names = (name for name in renamed if not QUANTIZATION_PARTS.search(name))
    return {name: StoredTensor(name) for name in stored_names}


def open_tensors(folder: Path) -> dict[str, StoredTensor]:
    shards = _shards_in(folder)
    others = [file.name for file in folder.glob("*.safetensors")]
    if shards == [SINGLE_FILE] and len(others) == 1 and others != shards:
        raise SetupError(
            f"{folder} has no {SINGLE_FILE}. If {others[0]} is the whole model, rename it"
        )
    tensors: dict[str, StoredTensor] = {}
    with _explain_unreadable(folder):
        for shard in shards:
            file = safe_open(folder / shard, "pt")
            names = file.keys()
            tensors |= {name: StoredTensor(name, partial(file.get_tensor, name)) for name in names}
    return tensors


def has_weights(folder: Path) -> bool:
    return all((folder / shard).exists() for shard in _shards_in(folder))


def _shards_in(folder: Path) -> list[str]:
    return sorted(set(read_index(folder).values())) or [SINGLE_FILE]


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
