"""Reads a PEFT adapter's adapter_config.json, and refuses what cannot be merged."""

import math
from dataclasses import dataclass
from pathlib import Path

from gpu_worker.engine.config.json_files import read_json
from gpu_worker.engine.errors import SetupError

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
MARKER_FILE = "headrace-merges-the-adapter"
# These make an adapter more than a sum of weights, so merging it would give other answers.
MUST_BE_UNSET = (
    *("alora_invocation_tokens", "arrow_config", "layer_replication", "target_parameters"),
    *("trainable_token_indices", "use_qalora", "use_bdlora"),
)
# Any other initialisation of an adapter, such as PiSSA, also changes the base model's weights.
PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True, kw_only=True)
class LoraSpec:
    base: str
    base_revision: str | None
    alpha: float
    alpha_pattern: dict[str, float]
    use_rslora: bool


def is_lora_overlay(folder: Path) -> bool:
    """Say whether the folder is an overlay, which links to an adapter and to its base model.

    A folder that was saved with both may have merged them already, so its adapter is ignored.
    """
    return (folder / MARKER_FILE).exists()


def read_lora_spec(folder: Path) -> LoraSpec | None:
    if not (file := folder / CONFIG_FILE).exists():
        return None
    config = read_json(file)
    unsupported = {name: config[name] for name in MUST_BE_UNSET if config.get(name)}
    if config.get("peft_type") != "LORA":
        unsupported = {"peft_type": config.get("peft_type")}
    elif config.get("init_lora_weights", True) not in PLAIN_INITIALIZATIONS:
        unsupported = {"init_lora_weights": config["init_lora_weights"]}
    for name, value in unsupported.items():
        raise SetupError(
            f"The adapter's {name} is {value}, which is not supported. Merge the adapter with "
            "peft's merge_and_unload, and serve the result"
        )
    if not config.get("base_model_name_or_path"):
        raise SetupError(f"{file} has no base_model_name_or_path; add the base model's name to it")
    alpha, pattern = config.get("lora_alpha", 8), config.get("alpha_pattern") or {}
    for each in (alpha, *pattern.values()):
        if not (isinstance(each, int | float) and math.isfinite(each)):
            raise SetupError(f"{file} has the alpha {each!r}, which is not a number")
    return LoraSpec(
        base=config["base_model_name_or_path"],
        base_revision=config.get("revision"),
        alpha=alpha,
        alpha_pattern=pattern,
        use_rslora=bool(config.get("use_rslora")),
    )
