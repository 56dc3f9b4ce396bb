"""A model's tokenizer, chat template and end tokens."""

import contextlib
import importlib
import json
import os
import sys
from pathlib import Path

from gpu_worker.engine.errors import RequestError, SetupError
from jobs.bodies import Message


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
            self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self.end_tokens = _end_tokens(folder, self._tokenizer.eos_token_id)
        except Exception as error:  # transformers and tokenizers raise many unrelated types
            raise SetupError(f"Cannot load the tokenizer in {folder}: {error}") from error
        # With its vocabulary's file missing, transformers makes one of the special tokens alone.
        if not self.decode(self._tokenizer.encode("a", add_special_tokens=False)):
            raise SetupError(
                f"The tokenizer in {folder} has no vocabulary; is tokenizer.json there?"
            )
        self.max_context = max_context
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))
        with contextlib.suppress(RequestError):  # compiles the template, ahead of the first job
            self.encode_chat([Message.read({"role": "user", "content": ""})])

    def encode_text(self, text: str) -> list[int]:
        """With the model's BOS, unless the text brings its own."""
        bos = self._tokenizer.bos_token
        return self._encode(text, add_special_tokens=not (bos and text.startswith(bos)))

    def encode_chat(self, messages: list[Message]) -> list[int]:
        if not self._tokenizer.chat_template:
            raise RequestError(
                "no_chat_template", "This model has no chat template; use /v1/completions."
            )
        try:
            text = self._tokenizer.apply_chat_template(
                list(map(_as_turn, messages)), add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(
                "invalid_prompt", f"The model's chat template refused the messages: {error}"
            ) from error
        return self._encode(str(text), add_special_tokens=False)  # the template writes them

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


def _as_turn(message: Message) -> dict[str, str]:
    turn = {
        "role": "system" if message.role == "developer" else message.role,
        "content": "".join(part.text for part in message.content),
    }
    return turn | {"name": message.name} if message.name else turn


def _end_tokens(folder: Path, tokenizer_eos: int | None) -> frozenset[int]:
    """Models name them in up to three places, as one or a list, and the places often differ."""
    found = {tokenizer_eos}
    for file in (folder / "config.json", folder / "generation_config.json"):
        if file.exists():
            named = json.loads(file.read_bytes()).get("eos_token_id")
            found.update(named if isinstance(named, list) else [named])
    return frozenset(token for token in found if token is not None)
