"""Loads a model's tokenizer. Prompts and grammars must split text alike, so both load it here."""

import json
from pathlib import Path
from typing import Any

from gpu_worker.engine.config.json_files import read_json

# Mistral's Tekken vocabulary was trained with this pattern, which cuts text into words.
TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Some conversions of Tekken to tokenizer.json were given Llama 3's pattern by mistake.
LLAMA_3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Tekken reserves this many ids for special tokens. The 256 bytes follow in order.
TEKKEN_FIRST_BYTE = 1000


def load_tokenizer(folder: Path) -> Any:
    """Return the folder's transformers tokenizer, with Mistral's pattern corrected if it is wrong.

    transformers' own `fix_mistral_regex` goes by config.json. It would damage any other large
    vocabulary on the Mistral architecture, and it skips a model that transformers 5 has saved
    again. So the correction here goes by the vocabulary, unless tokenizer_config.json forbids it.
    The tokenizer's `is_corrected` says whether it differs from what transformers would load.
    """
    # This import is deferred so that a process can hide torch from transformers first.
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    requested = read_json(folder / "tokenizer_config.json").get("fix_mistral_regex")
    options: dict[str, Any] = {"local_files_only": True, "fix_mistral_regex": bool(requested)}
    tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **options)
    if is_corrected := type(tokenizer).__name__ == "LlamaTokenizer" and _is_byte_level(folder):
        # Some models name this class wrongly. transformers 5.17 obeys, and drops every space.
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, **options)
    if requested is not False and tokenizer.is_fast and _is_tekken(tokenizer.backend_tokenizer):
        is_corrected |= _correct_pattern(tokenizer.backend_tokenizer)
    tokenizer.is_corrected = is_corrected
    return tokenizer


def serialize_tokenizer(folder: Path) -> tuple[str, int]:
    """Return the folder's tokenizer as the JSON of the tokenizers library, and its size."""
    tokenizer = load_tokenizer(folder)
    tokenizer.backend_tokenizer.no_padding()
    tokenizer.backend_tokenizer.no_truncation()
    return tokenizer.backend_tokenizer.to_str(), len(tokenizer)


def _is_byte_level(folder: Path) -> bool:
    decoder = read_json(folder / "tokenizer.json").get("decoder") or {}
    return any(step.get("type") == "ByteLevel" for step in decoder.get("decoders", [decoder]))


def _is_tekken(backend: Any) -> bool:
    printable = range(ord("!"), ord("~") + 1)
    return all(backend.token_to_id(chr(byte)) == TEKKEN_FIRST_BYTE + byte for byte in printable)


def _correct_pattern(backend: Any) -> bool:
    """Replace Llama 3's pattern with Tekken's, and return whether it was there."""
    from tokenizers import Regex, pre_tokenizers

    if not isinstance(backend.pre_tokenizer, pre_tokenizers.Sequence):
        return False
    # The library shows a step's pattern only in its serialised form.
    steps = json.loads(backend.pre_tokenizer.__getstate__())["pretokenizers"]
    for index, step in enumerate(steps):
        if step.get("pattern") == {"Regex": LLAMA_3_PATTERN}:
            backend.pre_tokenizer[index] = pre_tokenizers.Split(Regex(TEKKEN_PATTERN), "isolated")
            return True
    return False
