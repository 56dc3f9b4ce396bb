"""Builds an engine that fits the model, the options and the machine."""

from pathlib import Path

import torch

from gpu_worker.engine import machine
from gpu_worker.engine.backends.base import Backend
from gpu_worker.engine.backends.choice import choose_backend
from gpu_worker.engine.block_pool import BlockPool
from gpu_worker.engine.engine import Engine
from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.models.checkpoint import Checkpoint
from gpu_worker.engine.models.decoder import Decoder
from gpu_worker.engine.models.spec import ModelSpec, read_spec
from gpu_worker.engine.options import EngineOptions
from gpu_worker.engine.scheduler import Scheduler

MIB = 2**20
# A CPU's memory is shared with the database, other workers and the page cache.
CACHE_SHARE_OF_FREE_MEMORY = 1 / 3


def load_engine(folder: Path, options: EngineOptions) -> Engine:
    torch.set_num_threads(min(torch.get_num_threads(), machine.usable_cores()))
    spec = read_spec(folder)
    max_context = options.max_context or spec.max_context
    if max_context > spec.max_context:
        raise SetupError(f"--max-context is {max_context}; the model allows {spec.max_context}")
    backend = choose_backend(options, spec)
    _require_memory(spec.num_parameters * backend.dtype.itemsize, "The model")
    with Checkpoint(folder) as checkpoint:
        model = Decoder(spec, checkpoint, backend, max_context)
    num_pages = _count_pages(spec, backend, options, max_context)
    scheduler = Scheduler(
        BlockPool(num_pages, backend.page_size),
        max_batch_size=options.max_batch_size,
        max_batch_tokens=options.max_batch_tokens,
        max_context=max_context,
    )
    return Engine(model, backend.allocate_cache(spec, num_pages), scheduler)


def _count_pages(
    spec: ModelSpec, backend: Backend, options: EngineOptions, max_context: int
) -> int:
    page_bytes = backend.page_size * spec.kv_values_per_token * backend.dtype.itemsize
    if options.kv_cache_mb:
        _require_memory(options.kv_cache_mb * MIB, "--kv-cache-mb")
        num_pages = options.kv_cache_mb * MIB // page_bytes
    else:
        affordable = int(machine.free_memory() * CACHE_SHARE_OF_FREE_MEMORY) // page_bytes
        full_batch = options.max_batch_size * (max_context // backend.page_size + 2)
        num_pages = min(affordable, full_batch)
    if num_pages == 0:
        raise SetupError(
            f"The KV cache is smaller than one page ({page_bytes / MIB:.1f} MiB); "
            "raise --kv-cache-mb"
        )
    return num_pages


def _require_memory(needed: int, what: str) -> None:
    if needed > (free := machine.free_memory()):
        raise SetupError(f"{what} needs {needed // MIB:,} MiB, and {free // MIB:,} MiB is free")
