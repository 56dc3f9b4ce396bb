"""The settings of a sentence-transformers model: its prompts, its pooling and what follows that."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gpu_worker.engine.config.json_files import read_json
from gpu_worker.engine.config.settings import require
from gpu_worker.engine.errors import UnsupportedModel

LATER_MODULES = ("Dense", "Dropout", "LayerNorm", "Normalize")
POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
# Older configs have a flag for each pooling. Several poolings are joined in this order.
FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens")
POOLING_FLAGS = dict(zip((*FLAGS, "lasttoken"), POOLINGS, strict=True))
DENSE_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")


class SentenceModule(NamedTuple):
    kind: str
    folder: Path
    config: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class TextSpec:
    """How texts are prepared. A model without sentence-transformers' files has the defaults."""

    max_length: int | None
    do_lower_case: bool
    # One of the prompts is put before each text. The default one has the name None.
    prompts: dict[str | None, str]
    is_cross_encoder: bool


@dataclass(frozen=True, kw_only=True)
class SentenceSpec:
    poolings: tuple[str, ...]
    # If this is false, the pooling leaves out the tokens of the prompt.
    pools_prompt: bool
    later_modules: tuple[SentenceModule, ...]
    truncate_dim: int | None

    @property
    def normalizes(self) -> bool:
        return bool(self.later_modules) and self.later_modules[-1].kind == "Normalize"


def is_sentence_model(folder: Path) -> bool:
    """Say whether the folder's modules pool tokens. A plain cross-encoder's do not."""
    kinds = {module.kind for module in _read_modules(folder)}
    return bool(kinds - {"Transformer", "LogitScore"})


def read_text_spec(folder: Path) -> TextSpec:
    text = read_json(folder / "sentence_bert_config.json")
    general = read_json(folder / "config_sentence_transformers.json")
    for name in ("processing_kwargs", "query_length", "document_length"):
        require(name, text.get(name) or None, (None,))
    if "message" in text.get("modality_config", {}):
        raise UnsupportedModel("this sentence-transformers model", "it needs a chat template")
    prompts = {name: prompt or "" for name, prompt in (general.get("prompts") or {}).items()}
    # sentence-transformers gives every model the first two, which are empty unless it sets them.
    prompts = {"query": "", "document": ""} | prompts
    require("default_prompt_name", default := general.get("default_prompt_name"), [None, *prompts])
    if not (longest := text.get("max_seq_length")):
        longest = read_json(folder / "tokenizer_config.json").get("model_max_length")
    return TextSpec(
        max_length=longest,
        do_lower_case=text.get("do_lower_case", False),
        prompts=prompts | {None: prompts.get(default, "")},
        is_cross_encoder=general.get("model_type") == "CrossEncoder",
    )


def read_sentence_spec(folder: Path) -> SentenceSpec:
    modules = _read_modules(folder)
    for index, (kind, path, _) in enumerate(modules):
        expected = (("Transformer",), ("Pooling",), LATER_MODULES)[min(index, 2)]
        if kind not in expected or (index == 0) != (path == folder):
            reason = f"it has a {kind} module where only {' or '.join(expected)} is supported"
            raise UnsupportedModel("this sentence-transformers model", reason)
    _, pooling, *later = modules
    task = read_json(folder / "sentence_bert_config.json").get("transformer_task")
    require("transformer_task", task, (None, "feature-extraction"))
    for module in later:
        if module.kind == "Dense":
            require("Dense activation", dense_activation(module), DENSE_ACTIVATIONS)
        source = module.config.get("module_input_name")
        require(f"{module.kind} input", source, (None, "sentence_embedding"))
    return SentenceSpec(
        poolings=_poolings(pooling.config),
        pools_prompt=pooling.config.get("include_prompt", True),
        later_modules=tuple(later),
        truncate_dim=read_json(folder / "config_sentence_transformers.json").get("truncate_dim"),
    )


def dense_activation(module: SentenceModule) -> str:
    name: str = module.config.get("activation_function", "torch.nn.Tanh")
    return name.rpartition(".")[2] if name.startswith("torch.nn.") else name


def _read_modules(folder: Path) -> list[SentenceModule]:
    modules = []
    for module in read_json(folder / "modules.json", list):
        package, _, kind = module["type"].rpartition(".")
        # A class from any other package is the model's own code, whatever its name.
        kind = kind if package.startswith("sentence_transformers") else module["type"]
        path = folder / module["path"]
        modules.append(
            SentenceModule(kind, path, read_json(path / "config.json") if module["path"] else {})
        )
    return modules


def _poolings(config: dict[str, Any]) -> tuple[str, ...]:
    flagged = [mode for flag, mode in POOLING_FLAGS.items() if config.get(f"pooling_mode_{flag}")]
    modes = config.get("pooling_mode") or flagged or "not given"
    modes = (modes,) if isinstance(modes, str) else tuple(modes)
    for mode in modes:
        require("pooling", mode, POOLINGS)
    return modes
