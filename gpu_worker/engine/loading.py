"""Builds an engine that fits the model, the options and the machine."""

import logging
from collections.abc import Iterator, Sequence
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
from gpu_worker.engine.backends.self_check import KernelUses
from gpu_worker.engine.config.lora import is_lora_overlay
from gpu_worker.engine.config.reader import Reader, read_any_spec, read_here, read_spec, read_task
from gpu_worker.engine.config.sentence import is_sentence_model, read_sentence_spec, read_text_spec
from gpu_worker.engine.config.settings import has_processor
from gpu_worker.engine.config.spec import (
    AdaptedSpec,
    AnySpec,
    DecoderSpec,
    EncoderSpec,
    ModelSpec,
    generates,
)
from gpu_worker.engine.core.block_pool import BlockPool
from gpu_worker.engine.core.kv_cache import PageAllocator
from gpu_worker.engine.core.scheduler import Scheduler
from gpu_worker.engine.embedder import Embedder, TextEncoder
from gpu_worker.engine.engine import Engine
from gpu_worker.engine.errors import SetupError, as_draft_error
from gpu_worker.engine.executor.cuda_graphs import MAX_GRAPH_ROWS
from gpu_worker.engine.executor.images import VisionTower
from gpu_worker.engine.executor.memory_profile import CacheSize, size_cache
from gpu_worker.engine.executor.model_runner import ModelRunner
from gpu_worker.engine.fit import limits_for_gpu, require_fit
from gpu_worker.engine.grammars.compiler import GrammarCompiler
from gpu_worker.engine.hardware import machine
from gpu_worker.engine.hardware.devices import rank_devices
from gpu_worker.engine.models.base import Model
from gpu_worker.engine.models.decoder import Decoder
from gpu_worker.engine.models.encoder import Encoder
from gpu_worker.engine.models.pooling import Pooler
from gpu_worker.engine.models.sharding import WHOLE_MODEL, Shard
from gpu_worker.engine.models.weights import (
    PlaceholderWeights,
    Progress,
    SafetensorsWeights,
    Weights,
    has_weights,
    read_index,
)
from gpu_worker.engine.options import (
    ADAPTED_ENCODER_LIMITS,
    CPU_LIMITS,
    ENCODER_LIMITS,
    EngineOptions,
    StepLimits,
)
from gpu_worker.engine.overlap import OverlappedEngine
from gpu_worker.engine.speculation.draft import DraftModel
from gpu_worker.engine.speculation.lookup import PromptLookup
from gpu_worker.engine.speculation.speculator import Proposer, Speculator

log = logging.getLogger(__name__)

DRAFT_GRAPH_ROWS = 8
NO_SPECULATION = "the model's recurrent states cannot take back a rejected token"


def read_model(folder: Path, options: EngineOptions, reader: Reader = read_here) -> AnySpec:
    """Describe the model in a folder, which need not have its weights yet."""
    found = reader(read_task if options.model_impl == "transformers" else read_any_spec, folder)
    spec: AnySpec
    if isinstance(found, str):
        # The adapter is imported only when it is needed, since that imports transformers.
        from gpu_worker.engine.adapter.architecture import read_adapted_spec

        spec = read_adapted_spec(folder, found)
    else:
        spec = found
    if spec.quantization and is_lora_overlay(folder):
        raise SetupError(
            "An adapter cannot be merged into quantised weights. Name the 16-bit model as "
            "base_model_name_or_path in adapter_config.json, and use --quantize"
        )
    return spec


def check_model(folder: Path, options: EngineOptions, reader: Reader = read_here) -> None:
    """Raise SetupError for a fault that shows without the weights, which need not be there yet."""
    spec = read_model(folder, options, reader)
    if not generates(spec):
        read_text_spec(folder)
        if is_sentence_model(folder):
            read_sentence_spec(folder)
        options = replace(options, tensor_parallel=1, max_context=None)
    context = spec.max_context if isinstance(spec, EncoderSpec) else _choose_context(spec, options)
    require_compatible(options)
    require_fit(spec, options)
    if isinstance(spec, ModelSpec):
        _check_weight_names(folder, spec)
    elif isinstance(spec, AdaptedSpec) and not has_weights(folder):
        # The probe takes seconds and the load repeats it, so it runs here only before a download.
        from gpu_worker.engine.adapter import loading as adapter

        adapter.check_without_weights(folder, spec, context)


def check_draft(folder: Path, reader: Reader = read_here) -> None:
    _check_weight_names(folder, reader(read_spec, folder))


def load_any_engine(
    folder: Path,
    options: EngineOptions,
    draft_folder: Path | None = None,
    on_progress: Progress = lambda: None,
    followers: Sequence[Connection] = (),
    reader: Reader = read_here,
) -> Engine | Embedder:
    """Load an engine, which never reads the folders again. Call `on_progress` for each weight.

    `followers` are pipes to a process for each further rank, which calls `load_follower`. An
    encoder has only one rank, and leaves them waiting.
    """
    spec = read_model(folder, options, reader)
    if isinstance(spec, EncoderSpec) or not generates(spec):
        assert not isinstance(spec, ModelSpec)
        return _load_embedder(folder, spec, replace(options, tensor_parallel=1), on_progress)
    _choose_context(spec, options)
    require_fit(spec, options)
    shard = process_group.lead(folder, options, followers)
    grammars = GrammarCompiler(folder, spec.vocab_size, reader)
    with _explain_out_of_memory():
        if isinstance(spec, AdaptedSpec):
            model, tower = _load_adapted(folder, spec, options, on_progress)
        else:
            model, tower = _load_family(folder, spec, options, shard, on_progress)
        draft = None
        if draft_folder:
            draft = _load_draft(draft_folder, model, options, on_progress, reader)
        grammars.wait_for_tokenizer()
        return_freed_memory()
        return build_engine(model, options, draft, grammars, followers, tower)


def load_engine(folder: Path, options: EngineOptions, draft_folder: Path | None = None) -> Engine:
    """Load a model that generates text, in this process alone."""
    if not isinstance(engine := load_any_engine(folder, options, draft_folder), Engine):
        raise SetupError(f"The model in {folder} does not generate text")
    return engine


def load_follower(leader: Connection, on_progress: Progress) -> ModelRunner:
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
    model: Model,
    options: EngineOptions,
    draft: Decoder | None = None,
    grammars: GrammarCompiler | None = None,
    followers: Sequence[Connection] = (),
    tower: VisionTower | None = None,
) -> Engine:
    backend = model.backend
    runner, (num_pages, num_states), limits = _build_runner(model, options, draft, followers, tower)
    pages = BlockPool(num_pages, backend.page_size)
    allocator = PageAllocator(pages, runner.layout.windows, num_states)
    scheduler = Scheduler(allocator, limits, model.max_context)
    proposers: list[Proposer] = []
    if model.state_bytes:
        if options.prompt_lookup:
            log.warning("--prompt-lookup is ignored, because %s", NO_SPECULATION)
    elif options.prompt_lookup or (options.prompt_lookup is None and not backend.is_asynchronous):
        proposers.append(PromptLookup())
    if draft:
        proposers.append(_build_draft_proposer(draft, runner, num_pages, limits))
    if proposers:
        # Speculative decoding needs each step's sampled tokens before it can prepare the next step,
        # so it cannot use OverlappedEngine.
        return Engine(runner, scheduler, Speculator(scheduler, proposers), grammars, tower)
    engine_class = OverlappedEngine if backend.is_asynchronous else Engine
    return engine_class(runner, scheduler, None, grammars, tower)


def _build_draft_proposer(
    draft: Decoder, runner: ModelRunner, num_pages: int, limits: StepLimits
) -> DraftModel:
    """Give the draft model a cache for as many tokens as the main runner's `num_pages` hold."""
    tokens = num_pages // len(runner.layout.windows) * runner.model.backend.page_size
    groups, page_size = len(draft.layout.windows), draft.backend.page_size
    pool = BlockPool(groups * -(-tokens // page_size), page_size)
    cost = draft.spec.num_parameters / runner.model.spec.num_parameters
    graph_rows = DRAFT_GRAPH_ROWS if runner.graphs else 0
    draft_runner = ModelRunner(draft, pool.num_pages, limits, graph_rows=graph_rows)
    return DraftModel(draft_runner, pool, limits.tokens, cost)


def _load_family(
    folder: Path, spec: ModelSpec, options: EngineOptions, shard: Shard, on_progress: Progress
) -> tuple[Model, VisionTower | None]:
    with SafetensorsWeights(folder, spec.family.prefix, on_progress) as weights:
        model = load_model(spec, weights, options, shard)
    # flash-attn's mask cannot show a token the rest of its image.
    if not (spec.family.prefix and has_processor(folder)) or options.backend == "flash":
        return model, None
    from gpu_worker.engine.adapter import loading as adapter

    return model, adapter.load_tower_alone(folder, model.backend, options.quantize, on_progress)


def _load_adapted(
    folder: Path, spec: AdaptedSpec, options: EngineOptions, on_progress: Progress
) -> tuple[Model, VisionTower | None]:
    from gpu_worker.engine.adapter import loading as adapter
    from gpu_worker.engine.adapter.probe import find_plan

    plan = find_plan(spec, context := _choose_context(spec, options))
    if plan.own_attention and options.kv_dtype != "auto":
        raise SetupError(f"{spec.architecture} keeps its own attention, so leave out --kv-dtype")
    backend = _prepare_backend(spec, options, uses=plan.uses)
    model = adapter.load_decoder(
        folder, spec, plan, backend, context, options.quantize, on_progress
    )
    return model, adapter.load_tower(folder, model, plan)


def _build_runner(
    model: Model,
    options: EngineOptions,
    draft: Decoder | None = None,
    followers: Sequence[Connection] = (),
    tower: VisionTower | None = None,
) -> tuple[ModelRunner, CacheSize, StepLimits]:
    """Return a runner, the size of its cache and its limits. All ranks do this in step."""
    limits = options.step_limits(CPU_LIMITS)
    if model.backend.device.type == "cuda":
        card = torch.cuda.get_device_properties(rank_devices(options)[0]).total_memory
        limits = limits_for_gpu(model.spec, options, card)
    size = size_cache(model, limits, options, draft, takes_images=tower is not None)
    rows = MAX_GRAPH_ROWS if options.cuda_graphs else 0
    runner = ModelRunner(
        model, size.pages, limits, num_states=size.states, graph_rows=rows, followers=followers
    )
    return runner, size, limits


def _choose_context(spec: DecoderSpec, options: EngineOptions) -> int:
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
    model: Model,
    options: EngineOptions,
    on_progress: Progress,
    reader: Reader,
) -> Decoder:
    if model.state_bytes:
        raise SetupError(NO_SPECULATION)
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
    folder: Path, spec: EncoderSpec | AdaptedSpec, options: EngineOptions, on_progress: Progress
) -> Embedder:
    sentence = read_sentence_spec(folder) if is_sentence_model(folder) else None
    require_fit(spec, options)
    backend = _prepare_backend(spec, options)
    model: TextEncoder
    with _explain_out_of_memory():
        if isinstance(spec, EncoderSpec):
            with SafetensorsWeights(folder, on_progress=on_progress) as weights:
                model = Encoder(spec, weights, backend, options.quantize)
            limits = ENCODER_LIMITS[backend.device.type]
        else:
            from gpu_worker.engine.adapter import loading as adapter

            model = adapter.load_encoder(folder, spec, backend, options.quantize, on_progress)
            limits = ADAPTED_ENCODER_LIMITS[backend.device.type]
    return_freed_memory()
    # --max-context may be meant for a chat model on the same worker, so a value above the encoder's
    # own limit is ignored rather than refused.
    lengths = spec.max_context, read_text_spec(folder).max_length, options.max_context
    max_length = min(filter(None, lengths))
    pooler = Pooler(sentence, backend.device) if sentence else None
    return Embedder(model, pooler, options.step_limits(limits), max_length, options.quantize)


def _prepare_backend(
    spec: AnySpec,
    options: EngineOptions,
    shard: Shard = WHOLE_MODEL,
    uses: KernelUses | None = None,
) -> Backend:
    cores = max(machine.usable_cores() // shard.ranks, 1)
    torch.set_num_threads(min(torch.get_num_threads(), cores))
    device = rank_devices(options)[shard.rank]
    if device.type == "cuda":
        # Triton and CUDA graphs run on the current device.
        torch.cuda.set_device(device)
    return select_backend(device, options, spec, uses)


@contextmanager
def _explain_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise SetupError(
            "The GPU ran out of memory while the engine started; lower --max-batch-tokens, "
            "--max-batch-size or --gpu-memory-fraction, or choose a smaller model"
        ) from error
