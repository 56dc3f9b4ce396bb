"""What a user may choose about an engine."""

from dataclasses import dataclass
from typing import Literal

BackendName = Literal["auto", "cpu", "reference"]
DtypeName = Literal["auto", "bfloat16", "float32"]


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """`auto` and None mean: fit the machine and the model."""

    device: str = "auto"
    backend: BackendName = "auto"
    dtype: DtypeName = "auto"
    max_batch_size: int = 128
    max_batch_tokens: int = 512
    max_context: int | None = None
    kv_cache_mb: int | None = None
