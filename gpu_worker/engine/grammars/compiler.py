"""Compiles grammars in a background thread, and caches the most recently used ones."""

import threading
from collections import OrderedDict
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from gpu_worker.engine.config.reader import Reader, read_here
from gpu_worker.engine.config.tokenizer import serialize_tokenizer
from gpu_worker.engine.errors import RequestError
from gpu_worker.engine.grammars.constraint import Constraint, parser_limits
from gpu_worker.engine.grammars.spelling import Speller
from gpu_worker.engine.request import Request

if TYPE_CHECKING:
    from llguidance import LLTokenizer

MAX_CACHED_GRAMMARS = 64
# llguidance (the grammar library) can take time quadratic in a grammar's size to compile it, so the
# size is limited. It follows a grammar's references recursively, so its thread needs a large stack.
MAX_CHARACTERS, STACK_BYTES = 128 * 1024, 256 * 2**20
# An idle engine waits this long at a time for a grammar to compile, then checks for new requests.
IDLE_WAIT_SECONDS = 0.02


class GrammarCompiler:
    def __init__(
        self, tokenizer_folder: Path | None, vocab_size: int, reader: Reader = read_here
    ) -> None:
        self._vocab_size = vocab_size
        self._compiler = ThreadPoolExecutor(1, "grammars")
        default_size = threading.stack_size(STACK_BYTES)
        # Run a no-op, so that the thread starts while the large stack size is in force.
        self._compiler.submit(int).result()
        threading.stack_size(default_size)
        # The folder may be gone by the first grammar, so it is read now, while the weights load.
        # The tokenizer is kept as JSON until then, which takes a small part of the memory.
        self._serialized = tokenizer_folder and self._compiler.submit(
            reader, serialize_tokenizer, tokenizer_folder
        )
        self._tokenizer: LLTokenizer | None = None
        self._speller: Speller | None = None
        self._cache: OrderedDict[str, Future[Constraint]] = OrderedDict()
        self._waiting: dict[str, tuple[Request, Future[Constraint]]] = {}

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def wait_for_tokenizer(self) -> None:
        """Return once the folder has been read. A failure to read it affects only grammars."""
        if self._serialized:
            futures.wait([self._serialized])

    def compile(self, request: Request) -> None:
        """Start compiling the request's grammar, or raise RequestError if it is too large."""
        if len(grammar := str(request.grammar)) > MAX_CHARACTERS:
            raise RequestError(
                "invalid_grammar",
                f"The output format has {len(grammar):,} characters; "
                f"the limit is {MAX_CHARACTERS:,}.",
            )
        if grammar not in self._cache:
            self._cache[grammar] = self._compiler.submit(self._compile, grammar, request.end_tokens)
        self._cache.move_to_end(grammar)
        self._waiting[request.id] = request, self._cache[grammar]
        if len(self._cache) > MAX_CACHED_GRAMMARS:
            self._cache.popitem(last=False)

    def forget(self, request_id: str) -> None:
        self._waiting.pop(request_id, None)

    def compiled(self, *, wait: bool) -> list[Request]:
        """Return the requests whose grammars have finished compiling, successfully or not."""
        if wait and self._waiting:
            compiling = {future for _, future in self._waiting.values()}
            futures.wait(compiling, IDLE_WAIT_SECONDS, futures.FIRST_COMPLETED)
        return [request for request, future in self._waiting.values() if future.done()]

    def constraint_for(self, request: Request) -> Constraint:
        """Return a new constraint for the request, or raise RequestError if compiling failed."""
        _, compiled = self._waiting.pop(request.id)
        if compiled.exception():
            # The fault was not in the grammar, so the next request tries again.
            self._cache.pop(str(request.grammar), None)
        constraint = compiled.result().for_new_answer()
        if error := constraint.error:
            raise error
        return constraint

    def _compile(self, grammar: str, end_tokens: frozenset[int]) -> Constraint:
        # Import llguidance lazily, so that an engine that gets no grammar runs without it.
        from llguidance import LLMatcher

        self._tokenizer = self._tokenizer or self._load_tokenizer(end_tokens)
        self._speller = self._speller or Speller(self._tokenizer)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=parser_limits())
        speller = self._speller if self._speller.suits(grammar) else None
        return Constraint(matcher, speller, end_tokens)

    def _load_tokenizer(self, end_tokens: frozenset[int]) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        ends = sorted(end_tokens)
        try:
            if not self._serialized:
                raise ValueError("the model has no tokenizer files")
            if fault := self._serialized.exception():
                raise ValueError(str(fault))
            text, size = self._serialized.result()
            tokenizer = LLTokenizer(text, max(self._vocab_size, size), ends, slices=[])
            return LLTokenizer(TokenizerWrapper(PlainTextTokenizer(tokenizer)), eos_token=ends)
        except ValueError as error:
            message = f"This model's tokenizer cannot follow an output format: {error}"
            raise RequestError("invalid_grammar", message) from None


class PlainTextTokenizer:
    """A tokenizer for llguidance that never encodes text as a special token.

    The model's tokenizer would encode the text `<think>` in a grammar as the special token of that
    name. The grammar would then reject that token, since it expects plain text.
    """

    def __init__(self, tokenizer: "LLTokenizer") -> None:
        self._tokenizer = tokenizer
        self.eos_token_id, self.bos_token_id = tokenizer.eos_token, None
        self.tokens = [tokenizer.decode_bytes([token]) for token in range(tokenizer.vocab_size)]
        self.special_token_ids = list(
            filter(tokenizer.is_special_token, range(tokenizer.vocab_size))
        )

    def __call__(self, text: bytes) -> list[int]:
        tokens = self._tokenizer.tokenize_bytes(text)
        is_plain = not any(map(self._tokenizer.is_special_token, tokens))
        return tokens if is_plain else self._tokenizer.greedy_tokenize(text.decode())
