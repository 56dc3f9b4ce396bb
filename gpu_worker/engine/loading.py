"""Builds an engine that fits the model, the options and the machine."""

from dataclasses import replace
from pathlib import Path

import torch

from gpu_worker.engine import machine
from gpu_worker.engine.backends.choice import choose_backend
from gpu_worker.engine.backends.host_memory import return_freed_memory
from gpu_worker.engine.block_pool import BlockPool
from gpu_worker.engine.devices import devices_for
from gpu_worker.engine.engine import Engine
from gpu_worker.engine.errors import SetupError, blaming_the_draft
from gpu_worker.engine.memory import count_pages, require_room_for_model
from gpu_worker.engine.models.checkpoint import Checkpoint, Weights
from gpu_worker.engine.models.decoder import Decoder
from gpu_worker.engine.models.spec import ModelSpec, read_spec
from gpu_worker.engine.options import DEFAULT_LIMITS, EngineOptions, StepLimits
from gpu_worker.engine.overlap import OverlappedEngine
from gpu_worker.engine.runner import Runner
from gpu_worker.engine.scheduler import Scheduler
from gpu_worker.engine.speculation.draft import DraftModel
from gpu_worker.engine.speculation.lookup import PromptLookup
from gpu_worker.engine.speculation.speculator import Guesser, Speculator

DRAFT_GRAPH_ROWS = 8


def load_engine(folder: Path, options: EngineOptions, draft_folder: Path | None = None) -> Engine:
    spec = read_spec(folder)
    try:
        with Checkpoint(folder) as checkpoint:
            model = load_model(spec, checkpoint, options)
        draft = _load_draft(draft_folder, model, options) if draft_folder else None
        return_freed_memory()
        return build_engine(model, options, draft)
    except torch.OutOfMemoryError as error:
        raise SetupError(
            "The GPU ran out of memory while the engine started; lower --max-batch-tokens, "
            "--max-batch-size or --gpu-memory-fraction, or choose a smaller model"
        ) from error


def load_model(spec: ModelSpec, weights: Weights, options: EngineOptions) -> Decoder:
    torch.set_num_threads(min(torch.get_num_threads(), machine.usable_cores()))
    max_context = options.max_context or spec.max_context
    if max_context > spec.max_context:
        raise SetupError(f"--max-context is {max_context}; the model allows {spec.max_context}")
    device = devices_for(options)[0]
    if device.type == "cuda":
        torch.cuda.set_device(device)  # Triton and graphs use the current one
    backend = choose_backend(device, options, spec)
    require_room_for_model(spec, backend, options)
    return Decoder(spec, weights, backend, max_context)


def build_engine(model: Decoder, options: EngineOptions, draft: Decoder | None = None) -> Engine:
    backend = model.backend
    default = DEFAULT_LIMITS[backend.device.type]
    limits = StepLimits(
        options.max_batch_size or default.sequences,
        options.max_batch_tokens or default.tokens,
        default.urgent_tokens,
    )
    num_pages = count_pages(model, limits, options, draft)
    scheduler = Scheduler(BlockPool(num_pages, backend.page_size), limits, model.max_context)
    graph_rows = limits.sequences if backend.is_asynchronous and options.cuda_graphs else 0
    runner = Runner(model, num_pages, graph_rows)
    guessers: list[Guesser] = []
    if options.prompt_lookup or (options.prompt_lookup is None and not backend.is_asynchronous):
        guessers.append(PromptLookup())
    if draft:
        page_size = draft.backend.page_size
        pool = BlockPool(-(-num_pages * backend.page_size // page_size), page_size)
        cost = draft.spec.num_parameters / model.spec.num_parameters
        draft_runner = Runner(draft, pool.num_pages, min(graph_rows, DRAFT_GRAPH_ROWS))
        guessers.append(DraftModel(draft_runner, pool, limits.tokens, cost))
    if guessers:  # they need each step's tokens before the next is planned, so nothing overlaps
        return Engine(runner, scheduler, Speculator(scheduler, guessers))
    return (OverlappedEngine if backend.is_asynchronous else Engine)(runner, scheduler)


@blaming_the_draft()
def _load_draft(folder: Path, model: Decoder, options: EngineOptions) -> Decoder:
    spec = read_spec(folder)
    if spec.vocab_size != model.spec.vocab_size:
        raise SetupError(
            f"it has a vocabulary of {spec.vocab_size:,} tokens, and the model one of "
            f"{model.spec.vocab_size:,}; choose a smaller model of the same family"
        )
    if 2 * spec.num_parameters > model.spec.num_parameters:
        raise SetupError("it is more than half the model's size, so it would save no time")
    options = replace(options, max_context=min(model.max_context, spec.max_context))
    with Checkpoint(folder) as checkpoint:
        return load_model(spec, checkpoint, options)
