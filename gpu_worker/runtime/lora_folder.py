"""Builds an overlay: one model folder with a base model's files, and a LoRA adapter's on top."""

import filecmp
import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open

from gpu_worker.engine.config.json_files import read_json
from gpu_worker.engine.config.lora import CONFIG_FILE, MARKER_FILE, WEIGHTS_FILE
from gpu_worker.engine.errors import SetupError

TOKENIZER_SETTINGS = "tokenizer_config.json"
VOCABULARY_FILES = ("tokenizer.model", "vocab.*", "merges.txt")
TOKENIZER_FILES = (
    "tokenizer*.*",
    *VOCABULARY_FILES,
    "added_tokens.json",
    "special_tokens_map.json",
)
TEMPLATE_FILES = ("chat_template.*", "additional_chat_templates")
PROCESSOR_FILE, IMAGE_PROCESSOR_FILE = "processor_config.json", "preprocessor_config.json"
SENTENCE_FILES = ("modules.json", "*sentence_*.json", "[0-9]*")
# These files of an adapter take the place of its base model's.
OWN_FILES = (
    CONFIG_FILE,
    WEIGHTS_FILE,
    "generation_config.json",
    PROCESSOR_FILE,
    IMAGE_PROCESSOR_FILE,
    *TOKENIZER_FILES,
    *TEMPLATE_FILES,
)
TABLES = ("embed_tokens", "lm_head", "wte", "word_embeddings")


def build_overlay(adapter: Path, base: Path) -> Path:
    """Return a folder of links in the Hub's cache. The same files always give the same folder."""
    from huggingface_hub.constants import HF_ASSETS_CACHE

    adapter, base = adapter.resolve(), base.resolve()
    _require_whole(adapter, base)
    sentence_files = SENTENCE_FILES if (adapter / "modules.json").exists() else ()
    own = _matching(adapter, OWN_FILES + sentence_files)
    kept = _matching(base, ["*"]) - _matching(base, [*_superseded(adapter, base), *sentence_files])
    files = {name: base / name for name in kept} | {name: adapter / name for name in own}
    config, texts = read_json(base / "config.json"), dict[str, str]()
    if vocab_size := _vocabulary_of(adapter):
        (config.get("text_config") or config)["vocab_size"] = vocab_size
        texts["config.json"] = json.dumps(config)
    if IMAGE_PROCESSOR_FILE in own and PROCESSOR_FILE in kept:
        # The base's processor may hold an image processor, which would hide the adapter's.
        settings = read_json(files[PROCESSOR_FILE])
        settings.pop("image_processor", None)
        texts[PROCESSOR_FILE] = json.dumps(settings)
    name = hashlib.sha256(repr((sorted(files.items()), texts)).encode()).hexdigest()[:32]
    if not (folder := Path(HF_ASSETS_CACHE, "headrace", "adapters", name)).exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        (draft / MARKER_FILE).touch()
        for file_name, file in files.items():
            if file_name in texts:
                (draft / file_name).write_text(texts[file_name])
            else:
                (draft / file_name).symlink_to(file)
        try:
            draft.rename(folder)
        except OSError:
            shutil.rmtree(draft)  # Another engine has just made the same folder.
    return folder


def _require_whole(adapter: Path, base: Path) -> None:
    if not (base / "config.json").exists():
        raise SetupError(f"The adapter's base model, {base}, has no config.json")
    # The base's settings could silently undo a changed file, and a fragment would lose end tokens.
    changed = _changed(adapter, base, TOKENIZER_FILES)
    if changed and "tokenizer_class" not in read_json(adapter / TOKENIZER_SETTINGS):
        raise SetupError(
            f"The adapter has its own {min(changed)}, but no {TOKENIZER_SETTINGS} that names a "
            "tokenizer_class. Save its whole tokenizer with save_pretrained"
        )


def _superseded(adapter: Path, base: Path) -> Iterator[str]:
    """Yield the patterns of the base's files that would hide the adapter's, or not fit them."""
    settings = read_json(adapter / TOKENIZER_SETTINGS)
    if _changed(adapter, base, ["tokenizer.json", *VOCABULARY_FILES]):
        yield from TOKENIZER_FILES
    elif "eos_token" in settings and _changed(adapter, base, [TOKENIZER_SETTINGS]):
        yield "special_tokens_map.json"
    if _matching(adapter, TEMPLATE_FILES) or settings.get("chat_template"):
        yield from TEMPLATE_FILES
    if (adapter / PROCESSOR_FILE).exists():
        yield from (PROCESSOR_FILE, IMAGE_PROCESSOR_FILE)


def _changed(adapter: Path, base: Path, patterns: Iterable[str]) -> set[str]:
    """Return the adapter's matching files that are not copies of its base's."""
    own = _matching(adapter, patterns)
    copies, *_ = filecmp.cmpfiles(adapter, base, own, shallow=False)
    return own - set(copies)


def _matching(folder: Path, patterns: Iterable[str]) -> set[str]:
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
