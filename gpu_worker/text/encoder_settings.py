"""What a worker knows of an embedding model, a reranker or a classifier."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gpu_worker.engine.config.json_files import read_json
from gpu_worker.engine.config.sentence import is_sentence_model, read_sentence_spec, read_text_spec
from jobs.model.catalog import ModelKind


@dataclass(frozen=True, kw_only=True)
class EncoderSettings:
    prompts: dict[str | None, str]
    do_lower_case: bool
    pools_prompt: bool = True
    normalizes: bool = False
    # This names each output of a reranker or a classifier. An embedding model has no labels.
    labels: tuple[str, ...] = ()
    problem_type: str | None = None

    @classmethod
    def of(cls, folder: Path, dimensions: int) -> Self:
        text = read_text_spec(folder)
        if is_sentence_model(folder) and not text.is_cross_encoder:
            sentence = read_sentence_spec(folder)
            return cls(
                prompts=text.prompts,
                do_lower_case=text.do_lower_case,
                pools_prompt=sentence.pools_prompt,
                normalizes=sentence.normalizes,
            )
        config = read_json(folder / "config.json")
        names = config.get("id2label") or {}
        return cls(
            prompts=text.prompts,
            do_lower_case=text.do_lower_case,
            labels=tuple(str(names.get(str(n), f"LABEL_{n}")) for n in range(dimensions)),
            problem_type=config.get("problem_type"),
        )

    @property
    def can_rerank(self) -> bool:
        """A model with named labels, such as POSITIVE, would not rank by relevance."""
        return len(self.labels) == 1 or self.labels == ("LABEL_0", "LABEL_1")

    @property
    def kind(self) -> ModelKind:
        if not self.labels:
            return ModelKind.EMBEDDER
        return ModelKind.RERANKER if len(self.labels) == 1 else ModelKind.CLASSIFIER
