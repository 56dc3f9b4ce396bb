"""Parses `--model [NAME=]SOURCE[@REVISION]`, fetches the model folder, and fingerprints it."""

import hashlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.options import EngineOptions

# A model's name is part of its queues' names, which RabbitMQ limits to 255 bytes.
MAX_NAME_BYTES = 200
SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt"]
WEIGHT_FILES = ["model*.safetensors"]
# Subfolders are not downloaded, since they usually hold the weights in other formats. The exception
# is a name that starts with a digit, such as sentence-transformers' `1_Pooling`.
IGNORE_PATTERN = "[!0-9]*/*"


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
        if not location or not name.isprintable() or len(name.encode()) > MAX_NAME_BYTES:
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

    def fetch(self, check_config: Callable[[Path], object]) -> Path:
        """Return the model folder, downloading it if necessary.

        `check_config` runs once every file but the weights is in the folder, and may raise to stop
        the download.
        """
        if _is_folder(self.location):
            if self.revision:
                raise SetupError(f"{self.location} is a folder, so it has no @{self.revision}")
            check_config(folder := Path(self.location).expanduser())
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
        from huggingface_hub import hf_hub_download, snapshot_download

        try:
            config = hf_hub_download(self.location, "config.json", revision=self.revision)
            # The snapshot folder is named after its commit. The other files are fetched by that
            # commit, because the branch may move in the meantime.
            folder = Path(config).parent
            download = partial(
                snapshot_download,
                self.location,
                revision=folder.name,
                ignore_patterns=IGNORE_PATTERN,
            )
            download(allow_patterns=SMALL_FILES)
            check_config(folder)
            download(allow_patterns=SMALL_FILES + WEIGHT_FILES)
        except SetupError:
            raise
        except Exception as error:
            # The hub, its HTTP client and the disk each raise their own exception types.
            raise SetupError(
                f"{self.location} is not a folder, and cannot be fetched from Hugging Face: {error}"
            ) from error
        return folder


@dataclass(frozen=True)
class PinnedModel:
    """The files that a worker's first engine loaded, and that every later one must load too."""

    folder: Path
    # A draft model changes no answer, so it needs no fingerprint.
    draft_folder: Path | None
    fingerprint: str


def _is_folder(text: str) -> bool:
    # `os.path` is used because pathlib raises on an overlong name or an unknown `~user`.
    return bool(text) and os.path.isdir(os.path.expanduser(text))  # noqa: PTH111, PTH112


CONFIG_FILES = (
    *("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
    *("modules.json", "1_Pooling/config.json", "sentence_bert_config.json"),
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
    for file in sorted(folder.glob("*.safetensors")):
        with file.open("rb", buffering=0) as weights:
            for offset in range(0, file.stat().st_size, STRIDE_BYTES):
                weights.seek(offset)
                digest.update(weights.read(SAMPLE_BYTES))
                on_progress()
    return f"fp_{digest.hexdigest()[:16]}"
