"""Builds an engine that fits the model, the options and the machine."""

from pathlib import Path

import torch

from gpu_worker.engine import machine
from gpu_worker.engine.backends.choice import choose_backend
from gpu_worker.engine.block_pool import BlockPool
from gpu_worker.engine.devices import devices_for
from gpu_worker.engine.engine import Engine
from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.memory import count_pages, require_room_for_model
from gpu_worker.engine.models.checkpoint import Checkpoint, Weights
from gpu_worker.engine.models.decoder import Decoder
from gpu_worker.engine.models.spec import ModelSpec, read_spec
from gpu_worker.engine.options import DEFAULT_LIMITS, EngineOptions, StepLimits
from gpu_worker.engine.overlap import OverlappedEngine
from gpu_worker.engine.runner import Runner
from gpu_worker.engine.scheduler import Scheduler


def load_engine(folder: Path, options: EngineOptions) -> Engine:
    spec = read_spec(folder)
    try:
        with Checkpoint(folder) as checkpoint:
            model = load_model(spec, checkpoint, options)
        return build_engine(model, options)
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


def build_engine(model: Decoder, options: EngineOptions) -> Engine:
    backend = model.backend
    default = DEFAULT_LIMITS[backend.device.type]
    limits = StepLimits(
        options.max_batch_size or default.sequences,
        options.max_batch_tokens or default.tokens,
        default.urgent_tokens,
    )
    num_pages = count_pages(model, limits, options)
    scheduler = Scheduler(BlockPool(num_pages, backend.page_size), limits, model.max_context)
    if not backend.is_asynchronous:
        return Engine(Runner(model, num_pages), scheduler)
    graph_rows = limits.sequences if options.cuda_graphs else 0
    return OverlappedEngine(Runner(model, num_pages, graph_rows), scheduler)
