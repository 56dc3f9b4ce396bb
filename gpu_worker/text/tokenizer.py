"""A model's tokenizer, chat template and end tokens."""

import importlib
import json
import os
import sys
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpu_worker.engine.config.tokenizer import load_tokenizer
from gpu_worker.engine.errors import RequestError, SetupError
from gpu_worker.text.chat_template import ChatTemplate

if TYPE_CHECKING:
    from llguidance import LLTokenizer


def import_tokenizers() -> None:
    """Import transformers' tokenizers. If torch is not loaded yet, block it, to save 200 MiB."""
    if "torch" not in sys.modules:
        # Without this setting, transformers warns that torch is missing.
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        sys.modules["torch"] = None  # type: ignore[assignment]
    importlib.import_module("transformers.models.auto.tokenization_auto")


class Tokenizer:
    def __init__(self, folder: Path, max_context: int) -> None:
        try:
            self._tokenizer: Any = load_tokenizer(folder)
            self.end_tokens = _end_tokens(folder, self._tokenizer.eos_token_id)
        except Exception as error:  # The libraries raise many unrelated exception types.
            raise SetupError(f"Cannot load the tokenizer in {folder}: {error}") from error
        # If the vocabulary file is missing, transformers builds a tokenizer of only special tokens.
        if not self.decode(self._tokenizer.encode("a", add_special_tokens=False)):
            raise SetupError(
                f"The tokenizer in {folder} has no vocabulary; is tokenizer.json there?"
            )
        self.max_context = max_context
        self.vocab_size = len(self._tokenizer)
        self.is_corrected: bool = self._tokenizer.is_corrected
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))
        added = self._tokenizer.added_tokens_decoder
        self._added: dict[str, int] = {entry.content: token for token, entry in added.items()}
        self._special = frozenset(token for token, entry in added.items() if entry.special)
        self.template = ChatTemplate(self._tokenizer)

    def encode_text(self, text: str) -> list[int]:
        """Encode a plain prompt, adding special tokens unless the text already starts with BOS."""
        bos = self._tokenizer.bos_token
        return self._encode(text, add_special_tokens=not (bos and text.startswith(bos)))

    def encode_chat(self, rendered: str) -> list[int]:
        # The chat template has already written the special tokens.
        return self._encode(rendered, add_special_tokens=False)

    def encode_piece(self, text: str) -> list[int]:
        """Encode text that continues other text, with no space added before it."""
        # SentencePiece adds a space to the start of a text, so the piece is encoded after a digit.
        before, tokens = self.encode_chat("0"), self.encode_chat(f"0{text}")
        return tokens[len(before) :] if tokens[: len(before)] == before else self.encode_chat(text)

    def encode_sentence(self, text: str, *, truncate: bool) -> list[int]:
        """Encode an input to embed. To save time, skip any text far beyond `max_context` tokens."""
        encode, end = partial(self._tokenizer.encode, verbose=False), 16 * self.max_context
        while end < len(text) and len(encode(text[:end])) < self.max_context + 128:
            end *= 4
        return list(
            encode(
                text[:end], truncation=truncate, max_length=self.max_context if truncate else None
            )
        )

    def added_token(self, text: str) -> int | None:
        return self._added.get(text)

    def tokens_containing(self, character: str) -> frozenset[int]:
        """Return every token whose text may contain this ASCII punctuation mark."""
        spellings, vocabulary = (character, f"<0x{ord(character):X}>"), self._tokenizer.get_vocab()
        return frozenset(vocabulary[p] for p in vocabulary if character in p or p in spellings)

    def pieces_of(self, tokens: list[int]) -> list[str]:
        return list(self._tokenizer.convert_ids_to_tokens(tokens))

    def bytes_of(self, token: int) -> bytes:
        """Return a token's bytes, which may be only part of a character.

        A model's vocabulary can be larger than its tokenizer's. The extra tokens have no bytes.
        """
        vocabulary = self._byte_vocabulary
        return vocabulary.decode_bytes([token]) if token < vocabulary.vocab_size else b""

    def prepare_bytes(self) -> None:
        """Load what `bytes_of` needs. Raise RequestError if this tokenizer cannot support it."""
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

    def decode_all(self, tokens: list[int]) -> str:
        """Decode the tokens, including the special ones."""
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def decoder(self, tags: Iterable[str]) -> Callable[[list[int]], str]:
        """Return a function like `decode` that keeps these tags, even as special tokens."""
        if (hidden := self._special - set(map(self.added_token, tags))) == self._special:
            return self.decode
        return lambda tokens: self.decode_all([token for token in tokens if token not in hidden])

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Tokenizing megabytes would block other jobs for seconds, so refuse text that cannot fit.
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
    """Return the EOS tokens of the tokenizer and of both config files, which often disagree."""
    found = {tokenizer_eos}
    for file in (folder / "config.json", folder / "generation_config.json"):
        if file.exists():
            named = json.loads(file.read_bytes()).get("eos_token_id")
            found.update(named if isinstance(named, list) else [named])
    return frozenset(token for token in found if token is not None)
