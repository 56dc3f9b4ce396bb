"""Builds an engine that fits the model, the options and the machine."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from gpu_worker.engine.backends.base import Backend
from gpu_worker.engine.backends.host_memory import return_freed_memory
from gpu_worker.engine.backends.reference import ReferenceBackend
from gpu_worker.engine.backends.registry import select_backend
from gpu_worker.engine.config.reader import read_any_spec, read_spec
from gpu_worker.engine.config.sentence import read_sentence_spec
from gpu_worker.engine.config.spec import EncoderSpec, ModelSpec
from gpu_worker.engine.core.kv_cache import BlockPool
from gpu_worker.engine.core.scheduler import Scheduler
from gpu_worker.engine.embedder import Embedder
from gpu_worker.engine.engine import Engine
from gpu_worker.engine.errors import SetupError, as_draft_error
from gpu_worker.engine.executor.memory_profile import count_pages, require_memory_for_model
from gpu_worker.engine.executor.model_runner import ModelRunner
from gpu_worker.engine.grammars.compiler import GrammarCompiler
from gpu_worker.engine.hardware import machine
from gpu_worker.engine.hardware.devices import devices_for
from gpu_worker.engine.models.decoder import Decoder
from gpu_worker.engine.models.encoder import Encoder
from gpu_worker.engine.models.weights import (
    PlaceholderWeights,
    SafetensorsWeights,
    Weights,
    read_index,
)
from gpu_worker.engine.options import DEFAULT_LIMITS, ENCODER_LIMITS, EngineOptions, StepLimits
from gpu_worker.engine.overlap import OverlappedEngine
from gpu_worker.engine.speculation.draft import DraftModel
from gpu_worker.engine.speculation.lookup import PromptLookup
from gpu_worker.engine.speculation.speculator import Proposer, Speculator

DRAFT_GRAPH_BATCH_SIZE = 8


def check_model(folder: Path, options: EngineOptions) -> None:
    """Raise SetupError for a fault that shows without the weights, which need not be there yet."""
    if isinstance(spec := read_any_spec(folder), EncoderSpec):
        read_sentence_spec(folder)
    else:
        _choose_context(spec, options)
        _check_weight_names(folder, spec)


def check_draft(folder: Path) -> None:
    _check_weight_names(folder, read_spec(folder))


def load_any_engine(
    folder: Path,
    options: EngineOptions,
    draft_folder: Path | None = None,
    on_progress: Callable[[], None] = lambda: None,
) -> Engine | Embedder:
    """Load an engine, which never reads the folders again. Call `on_progress` for each weight."""
    if isinstance(spec := read_any_spec(folder), EncoderSpec):
        return _load_embedder(folder, spec, options, on_progress)
    return load_engine(folder, options, draft_folder, on_progress)


def load_engine(
    folder: Path,
    options: EngineOptions,
    draft_folder: Path | None = None,
    on_progress: Callable[[], None] = lambda: None,
) -> Engine:
    spec = read_spec(folder)
    with _explain_out_of_memory():
        with SafetensorsWeights(folder, spec.family.prefix, on_progress) as weights:
            model = load_model(spec, weights, options)
        draft = _load_draft(draft_folder, model, options, on_progress) if draft_folder else None
        grammars = GrammarCompiler(folder, spec.vocab_size)
        return_freed_memory()
        return build_engine(model, options, draft, grammars)


def load_model(spec: ModelSpec, weights: Weights, options: EngineOptions) -> Decoder:
    max_context = _choose_context(spec, options)
    return Decoder(spec, weights, _prepare_backend(spec, options), max_context)


def build_engine(
    model: Decoder,
    options: EngineOptions,
    draft: Decoder | None = None,
    grammars: GrammarCompiler | None = None,
) -> Engine:
    backend = model.backend
    limits = _step_limits(options, DEFAULT_LIMITS[backend.device.type])
    num_pages = count_pages(model, limits, options, draft)
    scheduler = Scheduler(BlockPool(num_pages, backend.page_size), limits, model.max_context)
    has_graphs = backend.is_asynchronous and options.cuda_graphs
    graph_batch_size = limits.sequences if has_graphs and model.can_be_recorded else 0
    runner = ModelRunner(model, num_pages, graph_batch_size)
    proposers: list[Proposer] = []
    if options.prompt_lookup or (options.prompt_lookup is None and not backend.is_asynchronous):
        proposers.append(PromptLookup())
    if draft:
        page_size = draft.backend.page_size
        pool = BlockPool(-(-num_pages * backend.page_size // page_size), page_size)
        cost = draft.spec.num_parameters / model.spec.num_parameters
        draft_batch_size = (
            min(graph_batch_size, DRAFT_GRAPH_BATCH_SIZE) if draft.can_be_recorded else 0
        )
        draft_runner = ModelRunner(draft, pool.num_pages, draft_batch_size)
        proposers.append(DraftModel(draft_runner, pool, limits.tokens, cost))
    if proposers:
        # Speculative decoding needs each step's sampled tokens before it can prepare the next step,
        # so it cannot use OverlappedEngine.
        return Engine(runner, scheduler, Speculator(scheduler, proposers), grammars)
    engine_class = OverlappedEngine if backend.is_asynchronous else Engine
    return engine_class(runner, scheduler, None, grammars)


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
        experts=spec.experts and replace(spec.experts, intermediate_size=1),
    )
    with PlaceholderWeights(index, spec.family.prefix) as weights:
        Decoder(miniature, weights, ReferenceBackend(torch.device("cpu"), torch.float32), 1)


@as_draft_error()
def _load_draft(
    folder: Path, model: Decoder, options: EngineOptions, on_progress: Callable[[], None]
) -> Decoder:
    spec = read_spec(folder)
    if spec.vocab_size != model.spec.vocab_size:
        raise SetupError(
            f"it has a vocabulary of {spec.vocab_size:,} tokens, and the model one of "
            f"{model.spec.vocab_size:,}; choose a smaller model of the same family"
        )
    if 2 * spec.num_parameters > model.spec.num_parameters:
        raise SetupError("it is more than half the model's size, so it would save no time")
    options = replace(options, max_context=min(model.max_context, spec.max_context))
    with SafetensorsWeights(folder, spec.family.prefix, on_progress) as weights:
        return load_model(spec, weights, options)


def _load_embedder(
    folder: Path, spec: EncoderSpec, options: EngineOptions, on_progress: Callable[[], None]
) -> Embedder:
    sentence = read_sentence_spec(folder)
    with _explain_out_of_memory(), SafetensorsWeights(folder, on_progress=on_progress) as weights:
        model = Encoder(spec, sentence, weights, _prepare_backend(spec, options))
    return_freed_memory()
    # --max-context may be meant for a chat model on the same worker, so a value above the encoder's
    # own limit is ignored rather than refused.
    lengths = filter(None, (spec.max_context, sentence.max_length, options.max_context))
    limits = _step_limits(options, ENCODER_LIMITS[model.backend.device.type])
    return Embedder(model, limits, min(lengths))


def _prepare_backend(spec: ModelSpec | EncoderSpec, options: EngineOptions) -> Backend:
    torch.set_num_threads(min(torch.get_num_threads(), machine.usable_cores()))
    device = devices_for(options)[0]
    if device.type == "cuda":
        # Triton and CUDA graphs run on the current device.
        torch.cuda.set_device(device)
    backend = select_backend(device, options, spec)
    require_memory_for_model(spec, backend, options)
    return backend


def _step_limits(options: EngineOptions, default: StepLimits) -> StepLimits:
    sequences, tokens = options.max_batch_size, options.max_batch_tokens
    return replace(
        default, sequences=sequences or default.sequences, tokens=tokens or default.tokens
    )


@contextmanager
def _explain_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise SetupError(
            "The GPU ran out of memory while the engine started; lower --max-batch-tokens, "
            "--max-batch-size or --gpu-memory-fraction, or choose a smaller model"
        ) from error
