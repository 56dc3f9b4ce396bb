"""The settings of a sentence-transformers model: preprocessing, pooling and normalisation."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpu_worker.engine.errors import SetupError

MODULES = ("Transformer", "Pooling", "Normalize")
POOLINGS = ("cls", "lasttoken", "max", "mean", "mean_sqrt_len_tokens")
OLDER_POOLING_NAMES = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean"}


@dataclass(frozen=True, kw_only=True)
class SentenceSpec:
    pooling: str
    normalizes: bool
    max_length: int | None
    do_lower_case: bool
    prompt: str  # The prompt is prepended to every text.


def read_sentence_spec(folder: Path) -> SentenceSpec:
    def read(name: str) -> Any:
        return json.loads((folder / name).read_bytes()) if (folder / name).exists() else {}

    paths = {module["type"].rpartition(".")[2]: module["path"] for module in read("modules.json")}
    if "Pooling" not in paths:
        raise SetupError(
            "The encoder has no modules.json that says how to pool its tokens; "
            "use a sentence-transformers model"
        )
    if others := paths.keys() - MODULES:
        raise SetupError(f"The model has a {min(others)} module; supported: {', '.join(MODULES)}")
    pooling, text = read(f"{paths['Pooling']}/config.json"), read("sentence_bert_config.json")
    general = read("config_sentence_transformers.json")
    for name, settings in (("truncate_dim", general), ("processing_kwargs", text)):
        if value := settings.get(name):
            raise SetupError(f"The model's {name} is {value}; supported: None")
    prompt = (general.get("prompts") or {}).get(general.get("default_prompt_name"), "")
    if prompt and not pooling.get("include_prompt", True):
        raise SetupError("The model's include_prompt is False; supported: True")
    longest = text.get("max_seq_length") or read("tokenizer_config.json").get("model_max_length")
    return SentenceSpec(
        pooling=_pooling(pooling),
        normalizes="Normalize" in paths,
        max_length=longest,
        do_lower_case=text.get("do_lower_case", False),
        prompt=prompt,
    )


def _pooling(config: dict[str, Any]) -> str:
    flags = (name.partition("pooling_mode_")[2] for name, is_on in config.items() if is_on)
    modes = config.get("pooling_mode") or [OLDER_POOLING_NAMES.get(f, f) for f in flags if f]
    mode = modes if isinstance(modes, str) else " and ".join(modes) or "not given"
    if mode not in POOLINGS:
        raise SetupError(f"The model's pooling is {mode}; supported: {', '.join(POOLINGS)}")
    return mode
