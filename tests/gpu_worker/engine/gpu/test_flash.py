"""The flash backend, tested through a test double and against flash-attn's real signatures."""

import ast
import inspect
import random
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path

import pytest
import torch

from gpu_worker.engine.backends.reference import ReferenceBackend
from gpu_worker.engine.backends.registry import select_backend
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.options import EngineOptions
from gpu_worker.engine.overlap import OverlappedEngine
from gpu_worker.engine.request import Request
from tests.support.engines import generate, load_model, new_engine, spec_with_heads
from tests.support.servers import missing

CPU = torch.device("cpu")
FUNCTIONS = ("flash_attn_varlen_func", "flash_attn_with_kvcache")


def flash_backend():
    options = EngineOptions(backend="flash", dtype="float16")
    return select_backend(CPU, options, spec_with_heads(6, 2, 16))


@pytest.mark.long
def test_the_flash_backend_gives_the_same_tokens_as_the_reference(flash_double, tiny_model):
    choices = random.Random(0).choices
    stem = choices(range(259), k=260)
    prompts = [[7], stem[:254], stem + choices(range(259), k=3), stem + choices(range(259), k=9)]
    requests = [Request(str(i), prompt, 7 - i) for i, prompt in enumerate(prompts)]
    model = load_model(tiny_model, flash_backend())
    engine = new_engine(model, OverlappedEngine, num_pages=12, max_batch_tokens=200, graph_rows=4)
    reference = new_engine(load_model(tiny_model, ReferenceBackend(CPU, torch.float32)))

    tokens, cached = generate(engine, requests)
    assert tokens == generate(reference, requests)[0]
    assert cached == [0, 0, 0, 256]


def test_fresh_prefills_go_to_flash_attn_and_the_rest_to_triton(
    flash_double, tiny_model, monkeypatch
):
    flash = import_module("gpu_worker.engine.backends.gpu.flash")
    lengths, attend = [], flash.flash_attn_varlen_func

    def noting(*arguments, **keywords):
        lengths.append(arguments[3].diff().tolist())
        return attend(*arguments, **keywords)

    monkeypatch.setattr(flash, "flash_attn_varlen_func", noting)
    stem = list(range(3, 22))
    requests = [Request(str(i), p, 2) for i, p in enumerate([stem, [*stem, 5], [7], [8, 9, 4]])]
    model = load_model(tiny_model, flash.FlashPrefillBackend(CPU, torch.float16))
    reference = load_model(tiny_model, ReferenceBackend(CPU, torch.float32))
    assert generate(new_engine(model), requests) == generate(new_engine(reference), requests)
    assert lengths == [[19, 3]] * model.spec.num_layers


def test_a_long_fresh_prefill_gives_up_its_graph_for_flash_attn(
    flash_double, tiny_model, monkeypatch
):
    flash = import_module("gpu_worker.engine.backends.gpu.flash")
    monkeypatch.setattr(flash, "LONG_PREFILL", 6)
    model = load_model(tiny_model, flash.FlashPrefillBackend(CPU, torch.float16))
    graphs = new_engine(model, graph_rows=8).runner.graphs

    @torch.inference_mode()
    def is_replayed(new_tokens, lengths):
        step = StepInput.of([0] * sum(new_tokens), new_tokens, lengths, [[[0]], [[1]]])
        return graphs.run(torch.from_numpy(step.token_ids), step) is not None

    assert not is_replayed([1, 6], [9, 6])
    assert is_replayed([1, 6], [9, 7])
    assert is_replayed([3, 5], [3, 5])


def test_a_step_may_have_fewer_tokens_than_the_engine_has_slots(flash_double, tiny_model):
    flash = import_module("gpu_worker.engine.backends.gpu.flash")
    model = load_model(tiny_model, flash.FlashBackend(CPU, torch.float16))
    engine = new_engine(model, num_pages=4, max_batch_tokens=3, graph_rows=4096)
    reference = new_engine(load_model(tiny_model, ReferenceBackend(CPU, torch.float32)))
    requests = [Request(str(token), [token], 2) for token in (7, 8, 9)]
    assert generate(engine, requests) == generate(reference, requests)


@pytest.fixture
def real_signatures(request):
    """Parse flash-attn's signatures from its source, since an import needs its CUDA extension."""
    folders = [*sys.path, str(request.config.rootpath / "build/flash-attn")]
    package = PathFinder.find_spec("flash_attn", folders) or missing("flash-attn's source")
    source = Path(package.origin).with_name("flash_attn_interface.py").read_text()
    definitions = {n.name: n for n in ast.parse(source).body if isinstance(n, ast.FunctionDef)}

    def signature(arguments):
        for argument in arguments.args:
            argument.annotation = None
        return inspect.signature(eval(f"lambda {ast.unparse(arguments)}: None"))

    return {name: signature(definitions[name].args) for name in FUNCTIONS}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_calls_bind_as_in_the_real_flash_attn(name, real_signatures, flash_double, monkeypatch):
    calls, function = [], getattr(flash_double, name)

    def recording(*arguments, **keywords):
        calls.append((arguments, keywords))
        return function(*arguments, **keywords)

    monkeypatch.setattr(flash_double, name, recording)
    # Building the backend runs its start-up check, which calls both flash-attn functions.
    flash_backend()
    real, double = real_signatures[name], inspect.signature(function)
    assert calls
    for arguments, keywords in calls:
        theirs, ours = (each.bind(*arguments, **keywords).arguments for each in (real, double))
        assert {k: id(v) for k, v in theirs.items()} == {k: id(v) for k, v in ours.items()}
    assert real.parameters["causal"].default == double.parameters["causal"].default
