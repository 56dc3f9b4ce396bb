"""A model's tokenizer, chat template and end tokens."""

import threading
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gpu_worker.engine.config.json_files import read_json
from gpu_worker.engine.config.tokenizer import load_tokenizer
from gpu_worker.engine.errors import RequestError, SetupError
from gpu_worker.text.chat_template import ChatTemplate

if TYPE_CHECKING:
    from llguidance import LLTokenizer

# A long text's tokens are first counted in windows of up to about this many characters.
MAX_WINDOW = 32_768
# WordPiece makes a single unknown token of a word with more characters than this.
MAX_WORD_LENGTH = 100
# Encoding takes 60 or more times a text's size in memory, so larger texts are encoded one by one.
LARGE_TEXT_BYTES = 2**20


class TextPair(NamedTuple):
    tokens: list[int]
    types: bytes  # This says which text each token is from, if the model needs to be told.
    is_cut: bool


class Tokenizer:
    """Any thread may use this. Encoding releases the GIL, and changes none of the settings."""

    # All models share this lock, as they share the process's memory.
    _large_text_lock = threading.Lock()

    def __init__(self, folder: Path, max_context: int) -> None:
        try:
            self._tokenizer: Any = load_tokenizer(folder)
            _prefer_processors_template(folder, self._tokenizer)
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

    def encode_text(self, text: str, limit: int | None = None) -> list[int]:
        """Encode a plain prompt, adding special tokens unless the text already starts with BOS.

        Raise RequestError if it is clearly beyond `limit` tokens, by default `max_context`.
        """
        self._refuse_if_too_long(text, limit or self.max_context)
        bos = self._tokenizer.bos_token
        return self._encode(text, add_special_tokens=not (bos and text.startswith(bos)))

    def encode_chat(self, rendered: str, limit: int | None = None) -> list[int]:
        self._refuse_if_too_long(rendered, limit or self.max_context)
        # The chat template has already written the special tokens.
        return self._encode(rendered, add_special_tokens=False)

    def encode_piece(self, text: str) -> list[int]:
        """Encode text that continues other text, with no space added before it."""
        # SentencePiece adds a space to the start of a text, so the piece is encoded after a digit.
        before, tokens = self.encode_chat("0"), self.encode_chat(f"0{text}")
        return tokens[len(before) :] if tokens[: len(before)] == before else self.encode_chat(text)

    def encode_plain(self, text: str) -> list[int]:
        """Encode a piece of an answer so that it decodes exactly, with no special token in it."""
        if self.decode(self.encode_chat("0") + (tokens := self.encode_piece(text))) == f"0{text}":
            return tokens
        self.prepare_bytes()
        tokens = self._byte_vocabulary.greedy_tokenize(text)
        if b"".join(map(self.bytes_of, tokens)) != text.encode():
            raise RequestError("invalid_value", f"This model's tokens cannot spell {text!r:.100}.")
        return tokens

    def encode_sentence(self, text: str, *, truncate: bool) -> list[int]:
        """Encode an input to embed. To save time, skip any text far beyond `max_context` tokens."""
        limit = self.max_context
        tokens = self._encode(text[: self._overflows_at(text, limit)], add_special_tokens=True)
        if not truncate or len(tokens) <= limit:
            return tokens
        # The library's own truncation is a setting, which would affect other threads' texts.
        before, after = self._num_special_around
        head = before if self._tokenizer.truncation_side == "left" else limit - after
        return tokens[:head] + tokens[len(tokens) - (limit - head) :]

    def count_leading_tokens(self, prompt: str) -> int:
        """Count the tokens of a sentence's prompt, with any special tokens that come before it."""
        return len(self._encode(prompt, add_special_tokens=True)) - self._num_special_around[1]

    def encode_pairs(self, first: str, seconds: Iterable[str]) -> Iterator[TextPair]:
        """Encode a text together with each of some others. The longer of the two is cut to fit.

        The library's own truncation would also build every pairing of the parts that it cuts off.
        """
        layout, has_types = self._pair_layout, "token_type_ids" in self._tokenizer.model_input_names
        limit = self.max_context - sum(len(tokens) for side, _, tokens in layout if side is None)
        (query,), texts = self._encode_leading([first]), iter(seconds)
        # A few texts at a time keep the memory small, and still release the GIL for long.
        while documents := self._encode_leading(islice(texts, 32)):
            for document in documents:
                sides = self._cut_pair(query, document, limit)
                parts = [(kind, ids if side is None else sides[side]) for side, kind, ids in layout]
                yield TextPair(
                    [token for _, ids in parts for token in ids],
                    b"".join(bytes([kind]) * len(ids) for kind, ids in parts) * has_types,
                    len(query) + len(document) > limit,
                )

    def added_token(self, text: str) -> int | None:
        return self._added.get(text)

    def added_tokens(self, texts: Iterable[str]) -> frozenset[int]:
        return frozenset(self._added[text] for text in texts if text in self._added)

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
            message = f"This model's tokenizer cannot spell single tokens: {error}"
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
        with self._lock_if_large([text]):
            return list(
                self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
            )

    def _encode_leading(self, texts: Iterable[str]) -> list[list[int]]:
        """Encode each text without special tokens, and skip what is far beyond the context."""
        cut = [text[: self._overflows_at(text, self.max_context)] for text in texts]
        backend = self._tokenizer.backend_tokenizer
        with self._lock_if_large(cut):
            return [each.ids for each in backend.encode_batch_fast(cut, add_special_tokens=False)]

    def _lock_if_large(self, texts: list[str]) -> AbstractContextManager[object]:
        """Let only one thread at a time encode large texts, which takes much memory."""
        size = sum(len(text.encode(errors="replace")) for text in texts)
        return self._large_text_lock if size > LARGE_TEXT_BYTES else nullcontext()

    def _cut_pair(self, first: list[int], second: list[int], limit: int) -> list[list[int]]:
        """As in transformers, the shorter keeps up to half of `limit`, and the other the rest."""
        kept = min(len(first), len(second), limit // 2)
        lengths = (kept, limit - kept) if len(first) <= len(second) else (limit - kept, kept)
        cuts_left = self._tokenizer.truncation_side == "left"
        pairs = zip((first, second), lengths, strict=True)
        return [ids[max(len(ids) - n, 0) :] if cuts_left else ids[:n] for ids, n in pairs]

    def _refuse_if_too_long(self, text: str, limit: int) -> None:
        # Tokenizing a megabyte takes half a second and over 100 MiB.
        if len(text) > max(limit, self.max_context) * self._longest_token or (
            len(text) > limit and self._overflows_at(text, limit)
        ):
            message = f"The prompt has {len(text)} characters, and {self._describe_limit(limit)}."
            raise RequestError("context_length_exceeded", message)

    def _describe_limit(self, limit: int) -> str:
        if limit > self.max_context:
            return f"at most {limit} tokens can be counted"
        cache = f", of which the KV cache holds {limit}" if limit < self.max_context else ""
        return f"the context holds {self.max_context} tokens{cache}"

    def _overflows_at(self, text: str, limit: int) -> int | None:
        """Return a length at which the text has more than `limit` tokens, if one is found.

        The text is counted a window at a time, so memory stays flat. A cut can change the tokens
        near it, so those are left out, and the count is never too high.
        """
        margin = 2 * max(self._longest_token, MAX_WORD_LENGTH)
        size = max(min(16 * self.max_context, MAX_WINDOW), 16 * margin)
        start = count = 0
        # Only the tokenizers library, which nearly every model uses, says where each token is.
        while self._tokenizer.is_fast and (end := start + size) < len(text):
            backend = self._tokenizer.backend_tokenizer
            # Unlike `encode`, `encode_batch` releases the GIL.
            (window,) = backend.encode_batch([text[start:end]], add_special_tokens=False)
            tokens = range(len(window))
            first, last = (
                bisect_left(tokens, (position, 0), key=window.token_to_chars)
                for position in (margin, size - margin)
            )
            if (count := count + max(0, last - first)) > limit:
                return end
            # The next window starts with a word if it can. Where digits go in threes, for example,
            # any other start would change all the words that follow.
            word = window.word_to_chars(window.token_to_word(tokens[-1]))[0] if tokens else 0
            start += word if word > size - margin else size
        return None

    @cached_property
    def _num_special_around(self) -> tuple[int, int]:
        """How many special tokens are added before a text, and how many after it."""
        is_special = self._tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
        return is_special.index(0), is_special[::-1].index(0)

    @cached_property
    def _pair_layout(self) -> list[tuple[int | None, int, list[int]]]:
        """Each part of a pair has its side (None for special tokens), its type and its tokens."""
        pair = self._tokenizer.backend_tokenizer.encode("a", "a")
        tokens = zip(pair.sequence_ids, pair.type_ids, pair.ids, strict=True)
        parts = groupby(tokens, lambda token: token[:2])
        return [(side, kind, [token[2] for token in part]) for (side, kind), part in parts]

    @cached_property
    def _byte_vocabulary(self) -> "LLTokenizer":
        from llguidance.hf import from_tokenizer

        return from_tokenizer(self._tokenizer, eos_token=sorted(self.end_tokens), slices=[])


def _prefer_processors_template(folder: Path, tokenizer: Any) -> None:
    """A vision model may keep its template for images in a file that only its processor reads."""
    file = folder / "chat_template.json"
    if file.exists() and not file.with_suffix(".jinja").exists():
        tokenizer.chat_template = read_json(file)["chat_template"]


def _end_tokens(folder: Path, tokenizer_eos: int | None) -> frozenset[int]:
    """Return the EOS tokens of the tokenizer and of both config files, which often disagree."""
    found = {tokenizer_eos}
    for file in (folder / "config.json", folder / "generation_config.json"):
        config = read_json(file)
        named = config.get("eos_token_id", (config.get("text_config") or {}).get("eos_token_id"))
        found.update(named if isinstance(named, list) else [named])
    return frozenset(token for token in found if token is not None)
