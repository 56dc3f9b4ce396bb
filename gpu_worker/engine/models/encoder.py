"""The BERT encoder. Texts are concatenated rather than padded, so no work is spent on padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.engine.backends.base import Backend, Projection
from gpu_worker.engine.backends.quantization import concatenate
from gpu_worker.engine.config.spec import EncoderSpec
from gpu_worker.engine.hardware.transfer import upload
from gpu_worker.engine.models.matrices import MatrixReader
from gpu_worker.engine.models.weights import Weights
from gpu_worker.engine.options import Quantization
from gpu_worker.engine.request import Request


@dataclass(frozen=True, slots=True)
class EncoderLayer:
    qkv: Projection
    attention_out: Projection
    attention_norm: Projection
    up: Projection
    down: Projection
    mlp_norm: Projection


class Encoder:
    implementation = "Headrace's own encoder"

    def __init__(
        self,
        spec: EncoderSpec,
        weights: Weights,
        backend: Backend,
        quantize: Quantization = "none",
    ) -> None:
        self.spec = spec
        self.backend = backend
        self._weights = weights
        self._matrices = MatrixReader(weights, backend.device, None, quantize)

        def table(name: str, rows: int) -> Tensor:
            return weights.take(f"embeddings.{name}_embeddings.weight", rows, spec.hidden_size)

        name, shape = "embeddings.word_embeddings", (spec.vocab_size, spec.hidden_size)
        self._words = backend.matrix(self._matrices.open(name, *shape, is_sensitive=True).read())
        positions = table("position", spec.first_position + spec.max_context)[spec.first_position :]
        types = table("token_type", spec.num_token_types).float().unsqueeze(1)
        # This has a row for each position with each type of token.
        self._positions = (positions + types).flatten(0, 1).to(backend.device)
        self._norm = self._load_norm("embeddings")
        self._layers = [self._load_layer(f"encoder.layer.{i}") for i in range(spec.num_layers)]
        self._classify = self._load_classifier() if spec.num_labels else None

    def encode(self, requests: Sequence[Request]) -> Tensor:
        """On a CPU, adjacent texts of equal length share one attention call."""
        device, lengths = self.backend.device, [len(request.prompt) for request in requests]
        plan = attend_by_length if device.type == "cpu" else attend_packed
        attend = plan(lengths, self.spec.num_heads, device)
        tokens = upload(np.fromiter(chain(*(r.prompt for r in requests)), np.int32), device)
        types = b"".join(r.token_types or bytes(len(r.prompt)) for r in requests)
        places = np.frombuffer(types, np.uint8).astype(np.int64) * self.spec.max_context
        places += np.concatenate(list(map(np.arange, lengths)))
        x = self._norm(self._words.rows(tokens).add_(self._positions[upload(places, device)]))
        for layer in self._layers:
            attended = attend(layer.qkv(x))
            if self._classify and layer is self._layers[-1]:
                # A classifier reads only each text's first token.
                firsts = upload(np.cumsum(lengths) - lengths, device)
                attended, x = attended[firsts], x[firsts]
            x = layer.attention_norm(layer.attention_out(attended).add_(x))
            x = layer.mlp_norm(layer.down(F.gelu(layer.up(x))).add_(x))
        return self._classify(x) if self._classify else x

    def _load_classifier(self) -> Projection:
        is_roberta, hidden = "classifier.dense.weight" in self._weights, self.spec.hidden_size
        names = (
            ["classifier.dense", "classifier.out_proj"]
            if is_roberta
            else ["pooler.dense", "classifier"]
        )
        dense = self._load_linear(names[:1], hidden, hidden)
        labels = self._load_linear(names[1:], self.spec.num_labels, hidden, is_sensitive=True)
        return lambda x: labels(dense(x).tanh_())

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

    def _load_linear(
        self, names: list[str], width: int, depth: int, *, is_sensitive: bool = False
    ) -> Projection:
        stored = (self._matrices.open(n, width, depth, is_sensitive=is_sensitive) for n in names)
        weight = concatenate([matrix.read() for matrix in stored])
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


def attend_by_length(lengths: list[int], heads: int, device: torch.device) -> Projection:
    """Attend with a call for each run of equal lengths, which wastes no arithmetic."""
    runs = [(len(list(same)), length) for length, same in groupby(lengths)]

    def attend(qkv: Tensor) -> Tensor:
        parts = zip(qkv.split([count * length for count, length in runs]), runs, strict=True)
        return torch.cat([_attend(part.unflatten(0, run), heads) for part, run in parts])

    return attend


def attend_packed(lengths: list[int], heads: int, device: torch.device) -> Projection:
    """Attend in one call, since a GPU would spend longer on many launches than on their work.

    The texts are packed into bins as long as the longest, and a mask keeps them apart.
    """
    # torch's fused kernels need a mask whose rows are a multiple of 16 long.
    width, starts, end = max(lengths) + -max(lengths) % 16, [], 0
    for length in lengths:
        starts.append(end if end % width + length <= width else end + -end % width)
        end = starts[-1] + length
    places = np.concatenate(
        [np.arange(n) + start for start, n in zip(starts, lengths, strict=True)]
    )
    rows, owners = np.zeros((2, end + -end % width), np.int64)
    rows[places], owners[places] = np.arange(len(places)), np.repeat(starts, lengths) + 1
    to_bins, to_rows = upload(rows.reshape(-1, width), device), upload(places, device)
    texts = upload(owners.reshape(-1, 1, width), device)
    mask = texts.unsqueeze(2) == texts.unsqueeze(3)
    return lambda qkv: _attend(qkv[to_bins], heads, mask)[to_rows]


def _attend(qkv: Tensor, heads: int, mask: Tensor | None = None) -> Tensor:
    """Attend within each sequence of `qkv`, [sequence, token, feature]. Return the rows."""
    q, k, v = qkv.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2).flatten(0, 1)
