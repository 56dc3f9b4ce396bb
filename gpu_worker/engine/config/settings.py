"""Parses config.json with transformers, after mending what it would reject or misread."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gpu_worker.engine.errors import SetupError, UnsupportedModel

Settings = dict[str, Any]

# A null setting counts as absent, except for these. A null window means that there is none. The
# others have no default that suits every model, so a null is refused rather than guessed at.
KEPT_IF_NULL = (
    *("sliding_window", "pad_token_id", "max_position_embeddings", "num_attention_heads"),
    *("rope_theta", "rope_local_base_freq", "rms_norm_eps", "layer_norm_eps", "hidden_act"),
    *("hidden_activation", "query_pre_attn_scalar", "num_experts_per_tok"),
)
WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json")


def read_architecture(folder: Path) -> str:
    """Return the class that config.json names. Raise SetupError if transformers lacks its type."""
    # This import is deferred so that an engine whose worker reads its config never makes it.
    from transformers import CONFIG_MAPPING

    with _explaining_config_errors(folder):
        settings = json.loads((folder / "config.json").read_bytes())
        architecture = str((settings.get("architectures") or [settings.get("model_type")])[0])
        if (model_type := settings.get("model_type")) not in CONFIG_MAPPING:
            reason = f"its model_type is {model_type}, which transformers has no code for"
            raise UnsupportedModel(architecture, reason)
        require("transformers_weights", settings.get("transformers_weights"), (None, *WEIGHT_FILES))
    return architecture


def read_plain_config(folder: Path) -> tuple[str, Any]:
    """Return the architecture, and the config as transformers' own code for it expects it."""
    from transformers import AutoConfig, PreTrainedConfig

    architecture = read_architecture(folder)
    with _explaining_config_errors(folder):
        settings = PreTrainedConfig.get_config_dict(folder, local_files_only=True)[0]
        for level in (settings, settings.get("text_config") or {}):
            if (scaling := level.get("rope_scaling")) and level.get("rope_parameters"):
                level["rope_scaling"] = _mend_rope_scaling(scaling, level["rope_parameters"])
        # The engine reads quantised weights itself, so transformers must not know of them.
        quantization = _quantization_in(settings) or _quantization_in(settings.get("text_config"))
        settings.pop("quantization_config", None)
        config = AutoConfig.for_model(**settings)
    config.quantization_config = quantization
    return architecture, config


def read_config(folder: Path) -> Any:
    """Return the transformers config of a family's text model."""
    from transformers import AutoConfig

    with _explaining_config_errors(folder):
        settings = json.loads((folder / "config.json").read_bytes())
        config = AutoConfig.for_model(**_mend(settings))
    text_config = config.get_text_config()
    # A multimodal model ties its embeddings by its outer config.
    if getattr(config, "tie_word_embeddings", False):
        text_config.tie_word_embeddings = True
    if quantization := _quantization_in(settings):
        text_config.quantization_config = quantization
    return text_config


def _quantization_in(settings: Settings | None) -> Any:
    settings = settings or {}
    # Early versions of compressed-tensors write `compression_config`, and MLX `quantization`.
    older = settings.get("compression_config") or {}
    given = settings.get("quantization_config") or settings.get("quantization")
    return given or (older if "config_groups" in older else None)


@contextmanager
def _explaining_config_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except Exception as error:
        # The validators in transformers raise many unrelated types of error.
        raise SetupError(f"Cannot read {folder / 'config.json'}: {error}") from error


def has_processor(folder: Path) -> bool:
    return any((folder / f"{name}_config.json").exists() for name in ("preprocessor", "processor"))


def require(name: str, value: object, supported: Collection[object]) -> None:
    if value not in list(supported):
        names = list(map(str, supported))
        shown = f'the text "{value}"' if value in names else value
        raise SetupError(f"The model's {name} is {shown}; supported: {', '.join(names)}")


def _mend(given: Settings) -> Settings:
    settings = {k: v for k, v in given.items() if v is not None or k in KEPT_IF_NULL}
    if settings.get("per_layer_config"):
        require("per_layer_config", settings["per_layer_config"], (None,))
    if "num_key_value_heads" in given and "num_attention_heads" in given:
        # Null means one for each query head, which is not every family's default.
        settings.setdefault("num_key_value_heads", given["num_attention_heads"])
    if scaling := settings.get("rope_scaling"):
        settings["rope_scaling"] = _mend_rope_scaling(scaling, settings.get("rope_parameters", {}))
    if "text_config" in settings:
        settings["text_config"] = _mend(settings["text_config"])
    return settings


def _mend_rope_scaling(scaling: Settings, parameters: Settings) -> Settings:
    """Complete the older `rope_scaling` block, which model cards tell users to add by hand.

    transformers lets the block replace all of `rope_parameters`, and so loses the model's
    `rope_theta`. For Gemma, it also overlooks the block's `type`.
    """
    if _is_by_layer_type(scaling):
        return scaling
    rope_type = scaling.get("rope_type") or scaling.get("type")
    if not rope_type and "factor" in scaling:
        raise SetupError("The model's rope_scaling has a factor and no rope_type")
    names = () if _is_by_layer_type(parameters) else ("rope_theta", "partial_rotary_factor")
    kept = {name: parameters[name] for name in names if parameters.get(name)}
    return kept | scaling | {"rope_type": rope_type or "default"}


def _is_by_layer_type(rope: Settings) -> bool:
    return any(isinstance(value, dict) for value in rope.values())
