"""What a worker knows of the model that its engine has loaded."""

import logging
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Self

from gpu_worker.engine.config.json_files import read_json
from gpu_worker.engine.request import EngineCapacity
from gpu_worker.text.encoder_settings import EncoderSettings
from gpu_worker.text.harmony import HarmonyFormat
from gpu_worker.text.images import ConversationImages, ImageSupport
from gpu_worker.text.option_scoring import OptionTree
from gpu_worker.text.reasoning import KNOWN_TAGS, ReasoningFormat
from gpu_worker.text.schemas import SchemaCache
from gpu_worker.text.tokenizer import Tokenizer
from jobs.model.bodies.base import GenerationBody
from jobs.model.bodies.conversation import Conversation, Effort
from jobs.model.catalog import ModelKind
from jobs.model.errors import Refusal
from jobs.model.job import Json

log = logging.getLogger(__name__)

MAX_CACHED_TREES = 16
SIDE_FILES = (
    *("*processor_config.json", "chat_template.json", "config_sentence_transformers.json"),
    *("[0-9]*/config.json", "[0-9]*/model.safetensors"),
)
# These settings of generation_config.json are used as defaults. Each maps to its request field.
BODY_NAMES = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")},
    "max_new_tokens": "max_tokens",
}
# These would change transformers' answers, except at the given value. Here they have no effect.
IGNORED_SETTINGS = {
    **dict.fromkeys(("bad_words_ids", "sequence_bias", "stop_strings", "forced_bos_token_id")),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "forced_eos_token_id")),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale"), 1),
}


@dataclass(frozen=True)
class LoadedModel:
    name: str
    fingerprint: str
    tokenizer: Tokenizer
    max_length: int
    default_max_tokens: int | None = None
    # These defaults come from generation_config.json, and are named as in a request body.
    defaults: Json = field(default_factory=dict)
    encoder: EncoderSettings | None = None  # This is None if the model generates text.
    default_truncate: bool = False
    images: ImageSupport | None = None
    # This is a hash of the files that change answers and that the fingerprint leaves out.
    side_files: str = ""
    dimensions: int = 0
    # This is the effort of a request that sets none.
    reasoning_effort: Effort | None = None
    schemas: SchemaCache = field(default_factory=SchemaCache)
    has_scaled_rope: bool = False

    @classmethod
    def of(
        cls,
        name: str,
        folder: Path,
        fingerprint: str,
        capacity: EngineCapacity,
        tokenizer: Tokenizer,
        default_max_tokens: int | None,
        reasoning_effort: Effort | None = None,
        default_truncate: bool = False,
        images: ImageSupport | None = None,
    ) -> Self:
        has_side_files = images or capacity.dimensions or (folder / "chat_template.json").exists()
        return cls(
            name,
            fingerprint,
            tokenizer,
            capacity.max_length,
            default_max_tokens,
            defaults=read_defaults(folder),
            encoder=EncoderSettings.of(folder, capacity.dimensions)
            if capacity.dimensions
            else None,
            default_truncate=default_truncate,
            images=images,
            side_files=_hash_side_files(folder) if has_side_files else "",
            dimensions=capacity.dimensions,
            reasoning_effort=reasoning_effort,
            has_scaled_rope=has_scaled_rope(folder),
        )

    @property
    def kind(self) -> ModelKind:
        return self.encoder.kind if self.encoder else ModelKind.GENERATOR

    def images_of(self, conversation: Conversation) -> ConversationImages:
        return ConversationImages(conversation.messages, self.images, self.tokenizer.encode_chat)

    @cached_property
    def reasoning_format(self) -> ReasoningFormat | HarmonyFormat | None:
        return HarmonyFormat.of(self.tokenizer) or ReasoningFormat.of(self.tokenizer)

    @cached_property
    def usual_reasoning_format(self) -> ReasoningFormat:
        return ReasoningFormat(*KNOWN_TAGS[0], self.tokenizer)

    @cached_property
    def option_tree(self) -> Callable[[tuple[str, ...]], OptionTree]:
        """Build the tree of some options. A batch's jobs share theirs, so recent ones are kept."""
        return lru_cache(MAX_CACHED_TREES)(partial(OptionTree, tokenizer=self.tokenizer))

    @property
    def cache_tag(self) -> str:
        """The model's fingerprint, length limit and defaults, as one string.

        A cached result is reused only while a worker with the same tag serves the model.
        """
        defaults = (f"{name}={value}" for name, value in self.defaults.items())
        may_reason = self.reasoning_format or self.reasoning_effort
        reasoning = [f"reasoning={self.reasoning_effort}"] if may_reason else []
        # A database may hold answers from a release that misread such a model's files.
        corrected = ["corrected"] if self.tokenizer.is_corrected or self.has_scaled_rope else []
        limits = f"{self.max_length} {self.default_max_tokens}"
        facts = [self.fingerprint, limits, *defaults, *reasoning, *corrected, self.side_files]
        truncating = ["truncating"] if self.encoder and self.default_truncate else []
        return " ".join(filter(None, facts + truncating))


def _hash_side_files(folder: Path) -> str:
    files = sorted(file for pattern in SIDE_FILES for file in folder.glob(pattern))
    return f"{zlib.crc32(b''.join(file.read_bytes() for file in files)):08x}"


def has_scaled_rope(folder: Path) -> bool:
    config = read_json(folder / "config.json")
    config = config.get("text_config") or config
    return bool(config.get("rope_scaling")) or "factor" in str(config.get("rope_parameters"))


def read_defaults(folder: Path) -> Json:
    config, defaults = read_json(folder / "generation_config.json"), Json()
    if config.get("do_sample") is False:
        config["temperature"] = 0
    for name, neutral in IGNORED_SETTINGS.items():
        if config.get(name) not in (None, [], neutral):
            log.warning("%s in generation_config.json is not supported, and is ignored.", name)
    for config_name, body_name in BODY_NAMES.items():
        try:
            defaults |= GenerationBody.read({body_name: config.get(config_name)}).model_dump(
                exclude_unset=True
            )
        except Refusal as refusal:
            log.warning("A default in generation_config.json is ignored. %s", refusal.message)
    return defaults
