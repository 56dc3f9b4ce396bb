"""The BERT encoder. Texts are concatenated rather than padded, so no work is spent on padding."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.engine.backends.base import Backend, Projection
from gpu_worker.engine.config.sentence import SentenceSpec
from gpu_worker.engine.config.spec import EncoderSpec
from gpu_worker.engine.hardware.transfer import upload
from gpu_worker.engine.models.weights import Weights

# Each pooling reduces [text, token, feature] to [text, feature].
POOLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda x: x[:, 0],
    "lasttoken": lambda x: x[:, -1],
    "max": lambda x: x.amax(1),
    "mean": lambda x: x.mean(1),
    "mean_sqrt_len_tokens": lambda x: x.sum(1).div(x.shape[1] ** 0.5),
}

# A run is (count, length): that many consecutive texts, all of that length.
EqualLengthRun = tuple[int, int]


@dataclass(frozen=True, slots=True)
class EncoderLayer:
    qkv: Projection
    attention_out: Projection
    attention_norm: Projection
    up: Projection
    down: Projection
    mlp_norm: Projection


class Encoder:
    def __init__(
        self, spec: EncoderSpec, sentence: SentenceSpec, weights: Weights, backend: Backend
    ) -> None:
        self.spec = spec
        self.backend = backend
        self._sentence = sentence
        self._weights = weights

        def table(name: str, rows: int) -> Tensor:
            return weights.take(f"embeddings.{name}_embeddings.weight", rows, spec.hidden_size)

        self._words = backend.matrix(table("word", spec.vocab_size))
        positions = table("position", spec.first_position + spec.max_context)[spec.first_position :]
        token_type = table("token_type", spec.num_token_types)[0]
        self._positions = (positions.float() + token_type).to(backend.device)
        self._norm = self._load_norm("embeddings")
        self._layers = [self._load_layer(f"encoder.layer.{i}") for i in range(spec.num_layers)]

    def embed(self, texts: list[list[int]]) -> Tensor:
        """Return float32 embeddings, shaped [text, feature].

        Adjacent texts of equal length share one attention call, so sorting by length is faster.
        """
        runs = [(len(list(same)), length) for length, same in groupby(map(len, texts))]
        tokens = upload(np.fromiter(chain(*texts), np.int32), self.backend.device)
        positions = torch.cat([self._positions[: len(text)] for text in texts])
        x = self._norm(self._words.rows(tokens).add_(positions))
        for layer in self._layers:
            attended = torch.cat([self._attend(qkv) for qkv in _split(layer.qkv(x), runs)])
            x = layer.attention_norm(layer.attention_out(attended).add_(x))
            x = layer.mlp_norm(layer.down(F.gelu(layer.up(x))).add_(x))
        pooled = torch.cat(list(map(POOLINGS[self._sentence.pooling], _split(x.float(), runs))))
        return F.normalize(pooled) if self._sentence.normalizes else pooled

    def _attend(self, qkv: Tensor) -> Tensor:
        q, k, v = qkv.unflatten(-1, (3, self.spec.num_heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v)
        return attended.transpose(1, 2).reshape(-1, self.spec.hidden_size)

    def _load_layer(self, prefix: str) -> EncoderLayer:
        hidden, inner = self.spec.hidden_size, self.spec.intermediate_size
        qkv = [f"{prefix}.attention.self.{part}" for part in ("query", "key", "value")]
        return EncoderLayer(
            qkv=self._load_linear(qkv, hidden, hidden),
            attention_out=self._load_linear([f"{prefix}.attention.output.dense"], hidden, hidden),
            attention_norm=self._load_norm(f"{prefix}.attention.output"),
            up=self._load_linear([f"{prefix}.intermediate.dense"], inner, hidden),
            down=self._load_linear([f"{prefix}.output.dense"], hidden, inner),
            mlp_norm=self._load_norm(f"{prefix}.output"),
        )

    def _load_linear(self, names: list[str], width: int, depth: int) -> Projection:
        weight = torch.cat([self._weights.take(f"{name}.weight", width, depth) for name in names])
        bias = torch.cat([self._weights.take(f"{name}.bias", width) for name in names])
        return self.backend.biased(weight, bias)

    def _load_norm(self, prefix: str) -> Projection:
        size, device = self.spec.hidden_size, self.backend.device
        weight, bias = (
            self._weights.take(f"{prefix}.LayerNorm.{name}", size).to(
                device, torch.float32, copy=True
            )
            for name in ("weight", "bias")
        )
        return partial(_layer_norm, weight, bias, self.spec.norm_epsilon)


def _layer_norm(weight: Tensor, bias: Tensor, epsilon: float, x: Tensor) -> Tensor:
    return F.layer_norm(x.float(), weight.shape, weight, bias, epsilon).to(x.dtype)


def _split(rows: Tensor, runs: list[EqualLengthRun]) -> list[Tensor]:
    """Split concatenated rows into one [text, token, feature] tensor per run of equal lengths."""
    parts = rows.split([count * length for count, length in runs])
    return [part.unflatten(0, run) for part, run in zip(parts, runs, strict=True)]
