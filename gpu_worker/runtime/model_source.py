"""Parses `--model [NAME=]SOURCE[@REVISION]`, fetches the model folder, and fingerprints it."""

import contextlib
import hashlib
import json
import os
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gpu_worker.engine.config.lora import CONFIG_FILE as LORA_CONFIG
from gpu_worker.engine.config.lora import WEIGHTS_FILE as LORA_WEIGHTS
from gpu_worker.engine.config.lora import is_lora_overlay, read_lora_spec
from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.options import EngineOptions
from gpu_worker.runtime.lora_folder import build_overlay
from jobs.model.weights import MAX_NAME_BYTES, ServedWeights, is_valid_name

NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
SMALL_FILES = [
    "*.json",
    "*.model",
    "*.txt",
    "chat_template.jinja",
    NAMED_TEMPLATES,
    LORA_WEIGHTS,
    "[0-9]*/model.safetensors",
]
WEIGHT_FILES = ["model*.safetensors"]
# The patterns above also match in subfolders, which usually hold the model in other formats. Only
# a subfolder that starts with a digit is needed, such as sentence-transformers' `1_Pooling`.
IGNORED_FILES = [f"[!0-9]*/*.{suffix}" for suffix in ("json", "model", "txt", "safetensors")]


@dataclass(frozen=True)
class ModelSource:
    # Jobs ask for the model by this name.
    name: str
    # The location is a local folder, or a repository on the Hugging Face Hub.
    location: str
    revision: str | None = None

    @classmethod
    def parse(cls, text: str, option: str = "--model") -> Self:
        name, source = "", text
        if "=" in text and not _is_folder(text):
            name, source = text.split("=", 1)
        location, revision = source, None
        if "@" in source and not _is_folder(source):
            location, revision = source.rsplit("@", 1)
        name = name or location
        if not location or not is_valid_name(name):
            raise SetupError(
                f"{option} should be [NAME=]SOURCE[@REVISION], with a NAME of at most "
                f"{MAX_NAME_BYTES} bytes, not {text!r}"
            )
        return cls(name, location, revision)

    @property
    def download_folder(self) -> Path | None:
        """The folder of the Hub's cache that grows while the model is downloaded."""
        if _is_folder(self.location):
            return None
        from huggingface_hub.constants import HF_HUB_CACHE

        return Path(HF_HUB_CACHE, "--".join(["models", *self.location.split("/")]), "blobs")

    @property
    def weights(self) -> ServedWeights:
        """The source and, once it has been fetched, the commit that its revision stands for."""
        if not (blobs := self.download_folder):
            return ServedWeights(os.path.realpath(os.path.expanduser(self.location)))  # noqa: PTH111
        with contextlib.suppress(OSError, ValueError):
            ref = blobs.parent / "refs" / (self.revision or "main")
            return ServedWeights(self.location, ref.read_text())
        return ServedWeights(self.location, self.revision)

    def fetch(self, check_config: Callable[[Path], object]) -> Path:
        """Return the model folder, downloading it unless the Hub's cache has all of it.

        `check_config` runs once every file but the weights is in the folder, and may raise to stop
        the download.
        """
        is_whole = self._complete_folder() is not None
        if base := self._base_of(folder := self._fetch_small_files()):
            base_folder = base.fetch(lambda partial: check_config(build_overlay(folder, partial)))
            merged = build_overlay(folder, base_folder)
        else:
            check_config(merged := folder)
        if not is_whole:
            self._download(folder.name, SMALL_FILES + WEIGHT_FILES)
            self._list_files(folder.name)
        return merged

    def fetch_config(self) -> Path:
        """Return the model folder, with every file but the weights, which may be missing."""
        base = self._base_of(folder := self._fetch_small_files())
        return build_overlay(folder, base.fetch_config()) if base else folder

    def _base_of(self, folder: Path) -> "ModelSource | None":
        """Return the base model, if the folder has an adapter and no model of its own."""
        is_adapter = (folder / LORA_CONFIG).exists() and not self._has_model(folder)
        if not (is_adapter and (lora := read_lora_spec(folder))):
            return None
        if _is_folder(lora.base) and read_lora_spec(Path(lora.base).expanduser()):
            raise SetupError("The adapter's base model is itself an adapter; merge that with peft")
        if os.path.isabs(lora.base) and not _is_folder(lora.base):  # noqa: PTH117
            raise SetupError(
                f"The adapter's base model is the folder {lora.base}, which is not here. Change "
                f"base_model_name_or_path in its {LORA_CONFIG}"
            )
        return ModelSource(
            self.name, lora.base, None if _is_folder(lora.base) else lora.base_revision
        )

    def _has_model(self, folder: Path) -> bool:
        is_there = any(folder.glob("model*.safetensors*"))
        if is_there or self._complete_folder() or not (folder / "config.json").exists():
            return is_there
        from huggingface_hub import file_exists

        with self._explaining_hub_errors():
            return file_exists(self.location, "model.safetensors", revision=folder.name)

    def _fetch_small_files(self) -> Path:
        if folder := self._complete_folder():
            return folder
        if self.location.lower().endswith(".gguf"):
            raise SetupError(
                f"{self.location} is a GGUF file, which this engine does not load. Start "
                "`llama-server --port 8080 --model FILE`, and give "
                "--model NAME=http://127.0.0.1:8080/v1 (see docs/upstream.md)"
            )
        if re.match(r"[^/]+:[0-9]+(/|$)", self.location):
            raise SetupError("A server's address in --model should start with http:// or https://")

        # This import is deferred so that processes that only parse model names do not load it.
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        with self._explaining_hub_errors():
            try:
                config = hf_hub_download(self.location, "config.json", revision=self.revision)
            except EntryNotFoundError as missing:
                try:
                    config = hf_hub_download(self.location, LORA_CONFIG, revision=self.revision)
                except EntryNotFoundError:
                    raise missing from None
        # The snapshot folder is named after its commit. The other files are fetched by that commit,
        # because the branch may move in the meantime.
        self._download((folder := Path(config).parent).name, SMALL_FILES)
        return folder

    def _complete_folder(self) -> Path | None:
        """Return a local folder, or a snapshot in the Hub's cache that is known to be whole.

        Another program may have downloaded only some files, and a model can run wrongly without
        the rest. So a snapshot counts only if `fetch` has listed its files, and they are all there.
        """
        if not (blobs := self.download_folder):
            if self.revision:
                raise SetupError(f"{self.location} is a folder, so it has no @{self.revision}")
            return Path(self.location).expanduser()
        with contextlib.suppress(OSError, ValueError):
            folder = blobs.parent / "snapshots" / (self.weights.revision or "main")
            if all(
                (folder / name).exists() for name in json.loads(_file_list(folder.name).read_text())
            ):
                return folder
        return None

    def _download(self, commit: str, patterns: list[str]) -> None:
        from huggingface_hub import snapshot_download

        with self._explaining_hub_errors():
            snapshot_download(
                self.location,
                revision=commit,
                allow_patterns=patterns,
                ignore_patterns=IGNORED_FILES,
            )

    def _list_files(self, commit: str) -> None:
        """Record the files that a commit needs, by the Hub's list and never by what is cached."""
        from huggingface_hub import list_repo_files
        from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

        # A failure is harmless: without the record, the next start asks the Hub again.
        with contextlib.suppress(Exception):
            needed = filter_repo_objects(
                list_repo_files(self.location, revision=commit),
                allow_patterns=SMALL_FILES + WEIGHT_FILES,
                ignore_patterns=IGNORED_FILES,
            )
            (record := _file_list(commit)).parent.mkdir(parents=True, exist_ok=True)
            record.write_text(json.dumps(list(needed)))

    @contextlib.contextmanager
    def _explaining_hub_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # The hub, its HTTP client and the disk each raise their own exception types.
            raise SetupError(
                f"{self.location} is not a folder, and cannot be fetched from Hugging Face: {error}"
            ) from error


@dataclass(frozen=True)
class FetchedModel:
    """The files that a worker's first engine loaded, and that every later one must load too."""

    name: str
    folder: Path
    # A draft model changes no answer, so it needs no fingerprint.
    draft_folder: Path | None
    weights: ServedWeights


def _file_list(commit: str) -> Path:
    """Return the file that lists a snapshot's files. Other patterns would need another list."""
    from huggingface_hub.constants import HF_ASSETS_CACHE

    patterns = zlib.crc32(repr((SMALL_FILES, WEIGHT_FILES, IGNORED_FILES)).encode())
    return Path(HF_ASSETS_CACHE, "headrace", f"{commit}-{patterns:08x}.json")


def _is_folder(text: str) -> bool:
    # `os.path` is used because pathlib raises on an overlong name or an unknown `~user`.
    return bool(text) and os.path.isdir(os.path.expanduser(text))  # noqa: PTH111, PTH112


CONFIG_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "modules.json",
    "1_Pooling/config.json",
    "sentence_bert_config.json",
)
# The fingerprint hashes only samples of the weights. That is enough, because training changes
# nearly every value of any matrix that it touches.
SAMPLE_BYTES, STRIDE_BYTES = 4096, 256 * 1024
DEFAULT_OPTIONS = EngineOptions()


def fingerprint(
    folder: Path,
    options: EngineOptions = DEFAULT_OPTIONS,
    on_progress: Callable[[], None] = lambda: None,
) -> str:
    """Hash the model's config files, quantization and samples of its weights into an id."""
    digest = hashlib.sha256(b"" if options.quantize == "none" else options.quantize.encode())
    digest.update(b"" if options.kv_dtype == "auto" else f"kv {options.kv_dtype}".encode())
    for file in (folder / name for name in CONFIG_FILES):
        digest.update(file.read_bytes() if file.exists() else b"")
    for file in sorted(folder.glob(NAMED_TEMPLATES)):
        digest.update(file.name.encode() + file.read_bytes())
    if is_lora_overlay(folder):
        # Samples could miss what training has changed in an adapter's small matrices.
        for name in (LORA_CONFIG, LORA_WEIGHTS):
            with (folder / name).open("rb") as adapter:
                digest.update(hashlib.file_digest(adapter, "sha256").digest())
    for file in sorted(folder.glob("*.safetensors")):
        with file.open("rb", buffering=0) as weights:
            for offset in range(0, file.stat().st_size, STRIDE_BYTES):
                weights.seek(offset)
                digest.update(weights.read(SAMPLE_BYTES))
                on_progress()
    return f"fp_{digest.hexdigest()[:16]}"
