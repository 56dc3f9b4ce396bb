"""A model's tokenizer, chat template and end tokens."""

import importlib
import json
import os
import sys
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpu_worker.engine.errors import RequestError, SetupError
from gpu_worker.text.chat_template import ChatTemplate

if TYPE_CHECKING:
    from llguidance import LLTokenizer


def import_tokenizers() -> None:
    """With torch hidden: transformers would load it, and a worker has no use for those 200 MiB."""
    if "torch" not in sys.modules:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that it is missing
        sys.modules["torch"] = None  # type: ignore[assignment]
    importlib.import_module("transformers.models.auto.tokenization_auto")


class Tokenizer:
    def __init__(self, folder: Path, max_context: int) -> None:
        from transformers import AutoTokenizer  # not at the top; see import_tokenizers

        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self.end_tokens = _end_tokens(folder, self._tokenizer.eos_token_id)
        except Exception as error:  # transformers and tokenizers raise many unrelated types
            raise SetupError(f"Cannot load the tokenizer in {folder}: {error}") from error
        # With its vocabulary's file missing, transformers makes one of the special tokens alone.
        if not self.decode(self._tokenizer.encode("a", add_special_tokens=False)):
            raise SetupError(
                f"The tokenizer in {folder} has no vocabulary; is tokenizer.json there?"
            )
        self.max_context = max_context
        self.vocab_size = len(self._tokenizer)
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))
        self.template = ChatTemplate(self._tokenizer)

    def encode_text(self, text: str) -> list[int]:
        """With the model's BOS, unless the text brings its own."""
        bos = self._tokenizer.bos_token
        return self._encode(text, add_special_tokens=not (bos and text.startswith(bos)))

    def encode_chat(self, rendered: str) -> list[int]:
        return self._encode(rendered, add_special_tokens=False)  # the template writes them

    def encode_sentence(self, text: str, *, truncate: bool) -> list[int]:
        """Of a long text, only as much is read as gives plenty of tokens."""
        encode, end = partial(self._tokenizer.encode, verbose=False), 16 * self.max_context
        while end < len(text) and len(encode(text[:end])) < self.max_context + 128:
            end *= 4
        return list(
            encode(
                text[:end], truncation=truncate, max_length=self.max_context if truncate else None
            )
        )

    def added_token(self, text: str) -> int | None:
        token: int | None = self._tokenizer.get_added_vocab().get(text)
        return token

    def bytes_of(self, token: int) -> bytes:
        """It may be part of a character. A model can have more tokens than its tokenizer."""
        vocabulary = self._byte_vocabulary
        return vocabulary.decode_bytes([token]) if token < vocabulary.vocab_size else b""

    def prepare_bytes(self) -> None:
        """Raises RequestError if `bytes_of` cannot work."""
        try:
            self.bytes_of(0)
        except ValueError as error:
            message = f"This model's tokenizer cannot spell single tokens, for logprobs: {error}"
            raise RequestError("unsupported_parameter", message) from error

    def decode(self, tokens: list[int]) -> str:
        return str(
            self._tokenizer.decode(
                tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
        )

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Megabytes take seconds to tokenise, and other jobs would wait for it.
        if len(text) > self.max_context * self._longest_token:
            raise RequestError(
                "context_length_exceeded",
                f"The prompt has {len(text)} characters, and the context holds "
                f"{self.max_context} tokens.",
            )
        return list(
            self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        )

    @cached_property
    def _byte_vocabulary(self) -> "LLTokenizer":
        from llguidance.hf import from_tokenizer

        return from_tokenizer(self._tokenizer, eos_token=sorted(self.end_tokens), slices=[])


def _end_tokens(folder: Path, tokenizer_eos: int | None) -> frozenset[int]:
    """Models name them in up to three places, as one or a list, and the places often differ."""
    found = {tokenizer_eos}
    for file in (folder / "config.json", folder / "generation_config.json"):
        if file.exists():
            named = json.loads(file.read_bytes()).get("eos_token_id")
            found.update(named if isinstance(named, list) else [named])
    return frozenset(token for token in found if token is not None)
