"""Compiles grammars beside the engine's loop, and keeps the latest."""

import threading
from collections import OrderedDict
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpu_worker.engine.errors import RequestError
from gpu_worker.engine.grammars.constraint import Constraint
from gpu_worker.engine.request import Request

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

KEPT = 64
# llguidance follows references by recursion, and its time can grow with the square of the size.
MAX_CHARACTERS, STACK_BYTES = 128 * 1024, 256 * 2**20
IDLE_WAIT_SECONDS = 0.02  # an engine with nothing else to do must still hear of new requests


class GrammarCompiler:
    def __init__(self, tokenizer_folder: Path | None, vocab_size: int) -> None:
        self._folder = tokenizer_folder
        self._vocab_size = vocab_size
        self._compiler = ThreadPoolExecutor(1, "grammars")
        usual = threading.stack_size(STACK_BYTES)
        self._compiler.submit(int).result()  # starts its thread
        threading.stack_size(usual)
        self._tokenizer: LLTokenizer | None = None
        self._kept: OrderedDict[str, Future[LLMatcher]] = OrderedDict()
        self._waiting: dict[str, tuple[Request, Future[LLMatcher]]] = {}

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def compile(self, request: Request) -> None:
        """Raises RequestError if the grammar is too large to try."""
        if len(grammar := str(request.grammar)) > MAX_CHARACTERS:
            raise RequestError(
                "invalid_grammar",
                f"The output format has {len(grammar):,} characters; "
                f"the limit is {MAX_CHARACTERS:,}.",
            )
        if grammar not in self._kept:
            self._kept[grammar] = self._compiler.submit(self._compile, grammar, request.end_tokens)
        self._kept.move_to_end(grammar)
        self._waiting[request.id] = request, self._kept[grammar]
        if len(self._kept) > KEPT:
            self._kept.popitem(last=False)

    def forget(self, request_id: str) -> None:
        self._waiting.pop(request_id, None)

    def compiled(self, *, wait: bool) -> list[Request]:
        """The requests for which `constraint_for` now answers at once."""
        if wait and self._waiting:
            compiling = {matcher for _, matcher in self._waiting.values()}
            futures.wait(compiling, IDLE_WAIT_SECONDS, futures.FIRST_COMPLETED)
        return [request for request, matcher in self._waiting.values() if matcher.done()]

    def constraint_for(self, request: Request) -> Constraint:
        """Raises RequestError if its grammar did not compile."""
        _, matcher = self._waiting.pop(request.id)
        constraint = Constraint(matcher.result().deep_copy(), request.end_tokens)
        if error := constraint.error:
            raise error
        return constraint

    def _compile(self, grammar: str, end_tokens: frozenset[int]) -> "LLMatcher":
        # Not at the top: an engine that is given no grammar runs without llguidance.
        from llguidance import LLMatcher, LLParserLimits

        self._tokenizer = self._tokenizer or self._load_tokenizer(end_tokens)
        limits = LLParserLimits(verbose_errors=False)
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)

    def _load_tokenizer(self, end_tokens: frozenset[int]) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper
        from llguidance.hf import from_tokenizer
        from transformers import AutoTokenizer

        try:
            tokenizer: Any = AutoTokenizer.from_pretrained(
                str(self._folder), trust_remote_code=False
            )
            size = max(self._vocab_size, len(tokenizer))
            vocabulary = PlainSpelling(from_tokenizer(tokenizer, size, sorted(end_tokens), []))
            return LLTokenizer(TokenizerWrapper(vocabulary), eos_token=sorted(end_tokens))
        except Exception as error:  # transformers and llguidance raise many unrelated types
            message = f"This model's tokenizer cannot follow an output format: {error}"
            raise RequestError("invalid_grammar", message) from None


class PlainSpelling:
    """A tokenizer as llguidance takes one, for which text never stands for a special token.

    A model's own would read `<think>` in a pattern as that token, which the pattern then refuses.
    """

    def __init__(self, own: "LLTokenizer") -> None:
        self._own = own
        self.eos_token_id, self.bos_token_id = own.eos_token, None
        self.tokens = [own.decode_bytes([token]) for token in range(own.vocab_size)]
        self.special_token_ids = list(filter(own.is_special_token, range(own.vocab_size)))

    def __call__(self, text: bytes) -> list[int]:
        tokens = self._own.tokenize_bytes(text)
        is_plain = not any(map(self._own.is_special_token, tokens))
        return tokens if is_plain else self._own.greedy_tokenize(text.decode())
