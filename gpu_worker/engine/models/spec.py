"""The shape of a model, read from its config. What we cannot compute rightly is refused by name."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from gpu_worker.engine.errors import SetupError

ARCHITECTURES = ("LlamaForCausalLM",)
ROPE_TYPES = ("default", "linear", "llama3")


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_context: int
    norm_epsilon: float
    rope: dict[str, Any]  # transformers' rope_parameters
    tied_embeddings: bool

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.num_layers * self.num_kv_heads * self.head_dim

    @property
    def num_parameters(self) -> int:
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_dim
        layers = self.num_layers * (attention + 3 * self.intermediate_size)
        return self.hidden_size * (layers + self.vocab_size * (1 if self.tied_embeddings else 2))


def read_spec(folder: Path) -> ModelSpec:
    try:
        # Judged on the raw file, since transformers may not know the model either.
        raw = json.loads((folder / "config.json").read_bytes())
        architecture = (raw.get("architectures") or [raw.get("model_type")])[0]
        _require("architecture", architecture, ARCHITECTURES)
        if "quantization_config" in raw:
            raise SetupError("Quantised checkpoints are not supported; use the original weights")
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except SetupError:
        raise
    except Exception as error:  # transformers' validators raise many unrelated types
        raise SetupError(f"Cannot read {folder / 'config.json'}: {error}") from error

    rope = config.rope_parameters
    _require("rope_type", rope["rope_type"], ROPE_TYPES)
    _require("partial_rotary_factor", rope.get("partial_rotary_factor", 1), (1,))
    _require("hidden_act", config.hidden_act, ("silu",))
    _require("attention_bias", config.attention_bias, (False,))
    _require("mlp_bias", config.mlp_bias, (False,))
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        max_context=config.max_position_embeddings,
        norm_epsilon=config.rms_norm_eps,
        rope=rope,
        tied_embeddings=config.tie_word_embeddings,
    )


def _require(name: str, value: object, supported: tuple[object, ...]) -> None:
    if value not in supported:
        raise SetupError(
            f"The model's {name} is {value}; supported: {', '.join(map(str, supported))}"
        )
