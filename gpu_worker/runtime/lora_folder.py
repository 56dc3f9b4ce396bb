"""Lays a LoRA adapter's folder over its base model's, so that the rest sees one model folder."""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

from safetensors import SafetensorError, safe_open

from gpu_worker.engine.config.lora import CONFIG_FILE, MARKER_FILE, WEIGHTS_FILE
from gpu_worker.engine.errors import SetupError

TEMPLATE_FILES = ("chat_template.*",)
# If an adapter has any file of a key, its own files of the value replace all of the base model's.
FILE_GROUPS = {
    ("tokenizer.json", "tokenizer.model", "vocab.*"): (
        *("tokenizer*", "vocab.*", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
        *TEMPLATE_FILES,
    ),
    ("tokenizer_config.json",): ("tokenizer_config.json", *TEMPLATE_FILES),
    TEMPLATE_FILES: TEMPLATE_FILES,
    ("*processor_config.json",): ("*processor_config.json",),
    ("modules.json",): ("modules.json", "*sentence_*.json", "[0-9]*"),
}
TABLES = ("embed_tokens", "lm_head", "wte", "word_embeddings")


def lay_over(adapter: Path, base: Path) -> Path:
    """Return a folder of links in the Hub's cache. The same files always give the same folder."""
    from huggingface_hub.constants import HF_ASSETS_CACHE

    files = {file.name: file for file in base.resolve().iterdir()}
    names = [CONFIG_FILE, WEIGHTS_FILE, "generation_config.json"]
    for signs, patterns in FILE_GROUPS.items():
        if _matching(adapter, signs):
            replaced = _matching(base, patterns)
            files = {name: file for name, file in files.items() if name not in replaced}
            names += _matching(adapter, patterns)
    files |= {name: adapter.resolve() / name for name in names if (adapter / name).exists()}
    config = _resized(files.pop("config.json").read_text(), _vocabulary_of(adapter))
    name = hashlib.sha256(repr((sorted(files.items()), config)).encode()).hexdigest()[:32]
    if not (folder := Path(HF_ASSETS_CACHE, "headrace", "adapters", name)).exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        (draft / "config.json").write_text(config)
        (draft / MARKER_FILE).touch()
        for file_name, file in files.items():
            (draft / file_name).symlink_to(file)
        try:
            draft.rename(folder)
        except OSError:
            shutil.rmtree(draft)  # Another engine has just made the same folder.
    return folder


def _matching(folder: Path, patterns: tuple[str, ...]) -> set[str]:
    return {file.name for pattern in patterns for file in folder.glob(pattern)}


def _vocabulary_of(adapter: Path) -> int | None:
    """Return the size of the embeddings that the adapter has saved, which may have new tokens."""
    endings = tuple(f"{table}{part}.weight" for table in TABLES for part in ("", ".base_layer"))
    try:
        with safe_open(adapter / WEIGHTS_FILE, "numpy") as file:
            names = file.keys()
            sizes = (file.get_slice(n).get_shape()[0] for n in names if n.endswith(endings))
            return next(sizes, None)
    except (OSError, SafetensorError) as error:
        raise SetupError(f"Cannot read {adapter / WEIGHTS_FILE}: {error}") from error


def _resized(config: str, vocab_size: int | None) -> str:
    if vocab_size is None:
        return config
    settings = json.loads(config)
    (settings.get("text_config") or settings)["vocab_size"] = vocab_size
    return json.dumps(settings)
