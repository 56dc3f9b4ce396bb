"""`--model [NAME=]SOURCE[@REVISION]`, and the folder that it stands for."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gpu_worker.engine.errors import SetupError, blaming_the_draft
from gpu_worker.engine.options import Quantization

MAX_NAME_BYTES = 200  # it is part of a queue's name, and RabbitMQ allows 255
FILES = ["*.json", "*.jinja", "*.model", "*.txt", "model*.safetensors"]
# Folders hold other formats, except sentence-transformers' numbered ones.
OTHER_FORMATS = "[!0-9]*/*"


@dataclass(frozen=True)
class ModelSource:
    name: str  # what jobs call it
    location: str  # a folder, or a name on the Hugging Face Hub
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

    def fetch(self, check_config: Callable[[Path], object]) -> Path:
        """The model's folder. `check_config` can refuse a model before its weights are fetched."""
        if _is_folder(self.location):
            if self.revision:
                raise SetupError(f"{self.location} is a folder, so it has no @{self.revision}")
            return Path(self.location).expanduser()

        # Not at the top: the API parses model names too, and should stay small.
        from huggingface_hub import hf_hub_download, snapshot_download

        try:
            config = hf_hub_download(self.location, "config.json", revision=self.revision)
            check_config(snapshot := Path(config).parent)
            # The folder is named for its commit. A branch, looked up again, may lead elsewhere.
            folder = snapshot_download(
                self.location,
                revision=snapshot.name,
                allow_patterns=FILES,
                ignore_patterns=OTHER_FORMATS,
            )
        except SetupError:
            raise
        except Exception as error:  # the hub, its HTTP client and the disk each have their own
            raise SetupError(
                f"{self.location} is not a folder, and cannot be fetched from Hugging Face: {error}"
            ) from error
        return Path(folder)


@blaming_the_draft()
def fetch_draft(text: str | None, check_config: Callable[[Path], object]) -> Path | None:
    return ModelSource.parse(text, option="it").fetch(check_config) if text else None


def _is_folder(text: str) -> bool:
    return bool(text) and os.path.isdir(os.path.expanduser(text))  # noqa: PTH111, PTH112 (never raise)


DESCRIPTIONS = (
    *("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
    *("modules.json", "1_Pooling/config.json", "sentence_bert_config.json"),
)
# Training changes nearly every value of a matrix that it touches, so samples are enough.
SAMPLE_BYTES, STRIDE_BYTES = 4096, 256 * 1024


def fingerprint(folder: Path, quantize: Quantization = "none") -> str:
    digest = hashlib.sha256(b"" if quantize == "none" else quantize.encode())
    for file in (folder / name for name in DESCRIPTIONS):
        digest.update(file.read_bytes() if file.exists() else b"")
    for file in sorted(folder.glob("*.safetensors")):
        with file.open("rb", buffering=0) as weights:
            for offset in range(0, file.stat().st_size, STRIDE_BYTES):
                weights.seek(offset)
                digest.update(weights.read(SAMPLE_BYTES))
    return f"fp_{digest.hexdigest()[:16]}"
