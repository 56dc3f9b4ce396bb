"""Builds an engine that fits the model, the options and the machine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from gpu_worker.engine import process_group
from gpu_worker.engine.backends.base import Backend
from gpu_worker.engine.backends.host_memory import return_freed_memory
from gpu_worker.engine.backends.reference import ReferenceBackend
from gpu_worker.engine.backends.registry import require_compatible, select_backend
from gpu_worker.engine.config.cache_layout import CacheLayout
from gpu_worker.engine.config.reader import Reader, read_any_spec, read_here, read_spec
from gpu_worker.engine.config.sentence import read_sentence_spec
from gpu_worker.engine.config.spec import EncoderSpec, ModelSpec
from gpu_worker.engine.core.kv_cache import BlockPool, PageAllocator
from gpu_worker.engine.core.scheduler import Scheduler
from gpu_worker.engine.embedder import Embedder
from gpu_worker.engine.engine import Engine
from gpu_worker.engine.errors import SetupError, as_draft_error
from gpu_worker.engine.executor.cuda_graphs import MAX_GRAPH_ROWS
from gpu_worker.engine.executor.memory_profile import count_pages
from gpu_worker.engine.executor.model_runner import ModelRunner
from gpu_worker.engine.fit import limits_for_gpu, require_fit
from gpu_worker.engine.grammars.compiler import GrammarCompiler
from gpu_worker.engine.hardware import machine
from gpu_worker.engine.hardware.devices import rank_devices
from gpu_worker.engine.models.decoder import Decoder
from gpu_worker.engine.models.encoder import Encoder
from gpu_worker.engine.models.sharding import WHOLE_MODEL, Shard
from gpu_worker.engine.models.weights import (
    PlaceholderWeights,
    SafetensorsWeights,
    Weights,
    read_index,
)
from gpu_worker.engine.options import (
    CPU_LIMITS,
    ENCODER_LIMITS,
    EngineOptions,
    StepLimits,
)
from gpu_worker.engine.overlap import OverlappedEngine
from gpu_worker.engine.speculation.draft import DraftModel
from gpu_worker.engine.speculation.lookup import PromptLookup
from gpu_worker.engine.speculation.speculator import Proposer, Speculator

DRAFT_GRAPH_ROWS = 8


def check_model(folder: Path, options: EngineOptions, reader: Reader = read_here) -> None:
    """Raise SetupError for a fault that shows without the weights, which need not be there yet."""
    if isinstance(spec := reader(read_any_spec, folder), EncoderSpec):
        read_sentence_spec(folder)
        require_fit(spec, replace(options, tensor_parallel=1))
    else:
        _choose_context(spec, options)
        require_compatible(options)
        require_fit(spec, options)
        _check_weight_names(folder, spec)


def check_draft(folder: Path, reader: Reader = read_here) -> None:
    _check_weight_names(folder, reader(read_spec, folder))


def load_any_engine(
    folder: Path,
    options: EngineOptions,
    draft_folder: Path | None = None,
    on_progress: Callable[[], None] = lambda: None,
    followers: Sequence[Connection] = (),
    reader: Reader = read_here,
) -> Engine | Embedder:
    """Load an engine, which never reads the folders again. Call `on_progress` for each weight.

    `followers` are pipes to a process for each further rank, which calls `load_follower`. An
    encoder has only one rank, and leaves them waiting.
    """
    if isinstance(spec := reader(read_any_spec, folder), EncoderSpec):
        return _load_embedder(folder, spec, replace(options, tensor_parallel=1), on_progress)
    return load_engine(folder, options, draft_folder, on_progress, followers, reader)


def load_engine(
    folder: Path,
    options: EngineOptions,
    draft_folder: Path | None = None,
    on_progress: Callable[[], None] = lambda: None,
    followers: Sequence[Connection] = (),
    reader: Reader = read_here,
) -> Engine:
    spec = reader(read_spec, folder)
    _choose_context(spec, options)
    require_fit(spec, options)
    shard = process_group.lead(folder, options, followers)
    grammars = GrammarCompiler(folder, spec.vocab_size, reader)
    with _explain_out_of_memory():
        with SafetensorsWeights(folder, spec.family.prefix, on_progress) as weights:
            model = load_model(spec, weights, options, shard)
        draft = None
        if draft_folder:
            draft = _load_draft(draft_folder, model, options, on_progress, reader)
        grammars.wait_for_tokenizer()
        return_freed_memory()
        return build_engine(model, options, draft, grammars, followers)


def load_follower(leader: Connection, on_progress: Callable[[], None]) -> ModelRunner:
    """Wait for the leader's invitation, and load this rank's part of its model."""
    invitation: process_group.Invitation = leader.recv()
    shard, options = process_group.accept(invitation), invitation.options
    spec = read_spec(invitation.folder)
    with _explain_out_of_memory():
        with SafetensorsWeights(invitation.folder, spec.family.prefix, on_progress) as weights:
            model = load_model(spec, weights, options, shard)
        return_freed_memory()
        return _build_runner(model, options)[0]


def load_model(
    spec: ModelSpec, weights: Weights, options: EngineOptions, shard: Shard = WHOLE_MODEL
) -> Decoder:
    max_context = _choose_context(spec, options)
    backend = _prepare_backend(shard.local_spec(spec), options, shard)
    return Decoder(spec, weights, backend, max_context, options.quantize, shard)


def build_engine(
    model: Decoder,
    options: EngineOptions,
    draft: Decoder | None = None,
    grammars: GrammarCompiler | None = None,
    followers: Sequence[Connection] = (),
) -> Engine:
    backend = model.backend
    runner, num_pages, limits = _build_runner(model, options, draft, followers)
    allocator = PageAllocator(BlockPool(num_pages, backend.page_size), runner.layout.windows)
    scheduler = Scheduler(allocator, limits, model.max_context)
    proposers: list[Proposer] = []
    if options.prompt_lookup or (options.prompt_lookup is None and not backend.is_asynchronous):
        proposers.append(PromptLookup())
    if draft:
        tokens, size = (
            num_pages // len(allocator.windows) * backend.page_size,
            draft.backend.page_size,
        )
        groups = len(CacheLayout.of(draft.spec, draft.max_context).windows)
        pool = BlockPool(groups * -(-tokens // size), size)
        cost = draft.spec.num_parameters / model.spec.num_parameters
        graph_rows = DRAFT_GRAPH_ROWS if runner.graphs else 0
        draft_runner = ModelRunner(draft, pool.num_pages, limits, graph_rows=graph_rows)
        proposers.append(DraftModel(draft_runner, pool, limits.tokens, cost))
    if proposers:
        # Speculative decoding needs each step's sampled tokens before it can prepare the next step,
        # so it cannot use OverlappedEngine.
        return Engine(runner, scheduler, Speculator(scheduler, proposers), grammars)
    engine_class = OverlappedEngine if backend.is_asynchronous else Engine
    return engine_class(runner, scheduler, None, grammars)


def _build_runner(
    model: Decoder,
    options: EngineOptions,
    draft: Decoder | None = None,
    followers: Sequence[Connection] = (),
) -> tuple[ModelRunner, int, StepLimits]:
    """Return a runner, its number of pages and its limits. All ranks do this in step."""
    limits = options.step_limits(CPU_LIMITS)
    if model.backend.device.type == "cuda":
        card = torch.cuda.get_device_properties(rank_devices(options)[0]).total_memory
        limits = limits_for_gpu(model.spec, options, card)
    num_pages = count_pages(model, limits, options, draft)
    graph_rows = MAX_GRAPH_ROWS if options.cuda_graphs else 0
    runner = ModelRunner(model, num_pages, limits, graph_rows=graph_rows, followers=followers)
    return runner, num_pages, limits


def _choose_context(spec: ModelSpec, options: EngineOptions) -> int:
    context = options.max_context or spec.default_context
    if context > spec.max_context:
        message = f"--max-context is {context}; the model allows {spec.max_context}"
        if spec.context_limited_by:
            message += f" without its {spec.context_limited_by}, which is not supported"
        raise SetupError(message)
    return context


def _check_weight_names(folder: Path, spec: ModelSpec) -> None:
    """Build a miniature of the model from its index, so that the loader itself checks the names."""
    if not (index := read_index(folder)):
        return
    miniature = replace(
        spec,
        vocab_size=1,
        hidden_size=1,
        intermediate_size=1,
        quantization=None,
        experts=spec.experts and replace(spec.experts, intermediate_size=1),
    )
    with PlaceholderWeights(
        index, spec.family.prefix, is_quantized=bool(spec.quantization)
    ) as weights:
        Decoder(miniature, weights, ReferenceBackend(torch.device("cpu"), torch.float32), 1)


@as_draft_error()
def _load_draft(
    folder: Path,
    model: Decoder,
    options: EngineOptions,
    on_progress: Callable[[], None],
    reader: Reader,
) -> Decoder:
    spec = reader(read_spec, folder)
    if spec.vocab_size != model.spec.vocab_size:
        raise SetupError(
            f"it has a vocabulary of {spec.vocab_size:,} tokens, and the model one of "
            f"{model.spec.vocab_size:,}; choose a smaller model of the same family"
        )
    if 2 * spec.num_parameters > model.spec.num_parameters:
        raise SetupError("it is more than half the model's size, so it would save no time")
    options = replace(
        options,
        max_context=min(model.max_context, spec.max_context),
        quantize="none" if spec.quantization else options.quantize,
        tensor_parallel=1,  # The draft model runs on the first rank alone.
    )
    require_fit(spec, options)
    with SafetensorsWeights(folder, spec.family.prefix, on_progress) as weights:
        return load_model(spec, weights, options)


def _load_embedder(
    folder: Path, spec: EncoderSpec, options: EngineOptions, on_progress: Callable[[], None]
) -> Embedder:
    sentence = read_sentence_spec(folder)
    require_fit(spec, options)
    with _explain_out_of_memory(), SafetensorsWeights(folder, on_progress=on_progress) as weights:
        model = Encoder(spec, sentence, weights, _prepare_backend(spec, options), options.quantize)
    return_freed_memory()
    # --max-context may be meant for a chat model on the same worker, so a value above the encoder's
    # own limit is ignored rather than refused.
    lengths = filter(None, (spec.max_context, sentence.max_length, options.max_context))
    limits = options.step_limits(ENCODER_LIMITS[model.backend.device.type])
    return Embedder(model, limits, min(lengths))


def _prepare_backend(
    spec: ModelSpec | EncoderSpec, options: EngineOptions, shard: Shard = WHOLE_MODEL
) -> Backend:
    cores = max(machine.usable_cores() // shard.ranks, 1)
    torch.set_num_threads(min(torch.get_num_threads(), cores))
    device = rank_devices(options)[shard.rank]
    if device.type == "cuda":
        # Triton and CUDA graphs run on the current device.
        torch.cuda.set_device(device)
    return select_backend(device, options, spec)


@contextmanager
def _explain_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise SetupError(
            "The GPU ran out of memory while the engine started; lower --max-batch-tokens, "
            "--max-batch-size or --gpu-memory-fraction, or choose a smaller model"
        ) from error
