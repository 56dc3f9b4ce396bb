"""Tells one set of weights from another, whatever name they are served under."""

import hashlib
from pathlib import Path

from gpu_worker.engine.options import Quantization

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
