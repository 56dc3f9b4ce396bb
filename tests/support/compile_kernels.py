"""Compiles, without a GPU, the kernels that the Triton backend launches for real models' shapes.

`python -m tests.support.compile_kernels 80` prints what was built for sm_80, as JSON. This needs
its own process, because a Triton kernel is defined for either the interpreter or the compiler.
"""

import argparse
import ast
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler.code_generator import CodeGenerator

from benchmarks.gpu.plan import GEMMA_4B, LLAMA_8B, QWEN3_30B_A3B, QWEN25_7B
from gpu_worker.engine.backends.base import DeltaInput, DeltaStates, Scoring
from gpu_worker.engine.backends.gpu.backend import TritonBackend
from gpu_worker.engine.backends.quantization import QuantizedWeight
from gpu_worker.engine.backends.self_check import MATMUL_ROWS
from gpu_worker.engine.backends.step_input import StepInput
from gpu_worker.engine.config.cache_layout import CacheLayout
from gpu_worker.engine.config.spec import HeadShape
from gpu_worker.engine.hardware.devices import Card

META = torch.device("meta")
HEADS = [replace(LLAMA_8B, head_dim=64), LLAMA_8B, GEMMA_4B]
# Each form has a type of value, a group size or 0, zero points, and 8-bit activations.
FORMS = [("int4", 128, True, False), ("fp8", 0, False, True)]
MORE_FORMS = [
    *(("int4", 32, True, False), ("int4", 128, False, False), ("int8", 0, False, False)),
    *(("int8", 128, True, False), ("int8", 0, False, True), ("fp8", 128, False, True)),
]


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=META)


def weight_of(width, depth, form, is_scattered=False):
    if form is None:
        return empty(width, depth)
    value_type, group, has_zeros, rounds = form
    groups = torch.arange(depth) // (group or depth)
    shape = width, int(groups[-1]) + 1
    zeros = empty(*shape, dtype=torch.int8) if has_zeros else None
    values = empty(width, depth, dtype=torch.int8)
    if is_scattered:
        groups = groups.flip(0)
    return QuantizedWeight(value_type, values, empty(*shape), zeros, groups, rounds)


def launch_attention(backend, spec, window):
    cache = backend.allocate_cache(spec, CacheLayout((window,), 1, ((0, 0),)), 1)
    step = StepInput.of([0] * 9, [1, 8], [900, 8], np.zeros((2, 1, 57)))
    qkv = empty(9, (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim)
    cache.attention(step)(0, qkv, empty(900, spec.head_dim, dtype=torch.float32))


def launch_experts(backend, form, all_rows, is_scattered=False):
    spec = QWEN3_30B_A3B.experts
    gate_up, down = weight_of(1536, 2048, form, is_scattered), weight_of(2048, 768, form)
    layer = backend.experts(spec, "silu", empty(128, 2048), [gate_up] * 128, [down] * 128)
    for rows in all_rows:
        layer(empty(rows, 2048))


def launch_adapters_kernels(backend):
    """Launch gpt-oss's attention and experts, Gemma 4's attention, and Qwen3.5's delta rule."""
    step = StepInput.of([0] * 9, [1, 8], [900, 8], np.zeros((2, 1, 57)))
    step = replace(step, lookahead=np.zeros(9, np.int32))
    floats = partial(empty, dtype=torch.float32)
    for heads, window, scoring in (
        (HeadShape(64, 8, 64), 128, Scoring(sinks=floats(64))),
        (HeadShape(32, 16, 256), 1024, Scoring(softcap=50, looks_ahead=True)),
        (HeadShape(32, 4, 512), 0, Scoring()),
    ):
        cache = backend.allocate_cache(heads, CacheLayout((window,), 1, ((0, 0),)), 1)
        qkv = empty(9, (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim)
        cache.attention(step)(0, qkv, None, scoring)
    stack = backend.stack([weight_of(5760, 2880, ("fp4", 32, False, False))] * 32)
    for rows in (4, 256, 512, 4096):
        stack(empty(rows, 2880), empty(rows, 4, dtype=torch.int64))
    states = DeltaStates(floats(2, 3, 8192), floats(2, 32, 128, 128))
    backend.gated_delta(
        DeltaInput(empty(9, 8192), floats(9, 32), floats(9, 32)), floats(4, 8192), states, step
    )


def launch_all(capability, is_thorough):
    def backend_with(kv_dtype):
        backend = TritonBackend(META, torch.bfloat16, kv_dtype)
        backend.card = Card(divmod(capability, 10), 132)
        return backend

    backend = backend_with(None)
    for spec in [*HEADS, QWEN25_7B, QWEN3_30B_A3B] if is_thorough else HEADS[1:]:
        launch_attention(backend, spec, window=1024 if spec.windows else 0)
        if is_thorough:
            launch_attention(backend_with(torch.int8), spec, window=0)
    for form in FORMS + MORE_FORMS * is_thorough:
        for rows in MATMUL_ROWS if is_thorough else (300,):
            backend.matrix(weight_of(6144, 4096, form))(empty(rows, 4096))
    for form in [None, *FORMS, MORE_FORMS[-1]] if is_thorough else [None]:
        launch_experts(backend, form, (256, 512, 2048, 8192) if is_thorough else (256,))
    if is_thorough:
        launch_experts(backend, FORMS[0], (256, 8192), is_scattered=True)
        launch_adapters_kernels(backend)
    backend.norm(empty(4096), 1e-5)(empty(3, 4096), empty(3, 4096))
    backend.grouped_norm(empty(36, 128), 1e-5)(empty(3, 5120))
    logits = empty(2, 151_936, dtype=torch.float32)
    backend.penalize(logits, torch.empty_like(logits, dtype=torch.int32), np.zeros((2, 5)))
    backend.sample(logits, np.zeros((2, 5), np.float32))


def watch_loops(lost):
    """Note each variable that a loop assigns to, but that the compiler leaves as it was before.

    That happens to `a = b` if both had the same value before the loop. The interpreter is right.
    """
    find_carries = CodeGenerator._find_carries

    def watched(generator, loop, before, *arguments, **options):
        carried, *rest = find_carries(generator, loop, before, *arguments, **options)
        names = (n for line in loop.body for n in ast.walk(line) if isinstance(n, ast.Name))
        assigned = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        lost.extend(assigned & set(before) - set(carried))
        return carried, *rest

    CodeGenerator._find_carries = watched


def compile_launches(capability, is_thorough):
    fake_driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(fake_driver)
    compiled, lost, run = {}, [], triton.JITFunction.run
    watch_loops(lost)

    def compile_only(function, *arguments, **options):
        kernel = run(function, *arguments, **options | {"warmup": True})
        named = zip(function.arg_names, arguments, strict=False)
        constants = {name: value for name, value in named if name.isupper()}
        compiled.setdefault(kernel.hash, (kernel, constants, lost.copy()))
        lost.clear()

    triton.JITFunction.run = compile_only
    launch_all(capability, is_thorough)
    return compiled.values()


def facts_of(kernel, constants, lost_assignments):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "constants": constants,
        "lost_assignments": lost_assignments,
        "target": re.search(r"\.target (\w+)", ptx)[1],
        "registers": int(usage["REG"]),
        # Spilled registers go on the stack.
        "spilled_bytes": int(usage["STACK"]) + int(usage["LOCAL"]),
        "shared_bytes": kernel.metadata.shared,
        "leaves_register_operands_in_flight": bool(
            re.search(r"wgmma\.mma_async\S+ {[^}]+}, {", ptx)
            and re.search(r"wgmma\.wait_group\S+ [1-9]", ptx)
        ),
        "is_pipelined": "cp.async" in ptx,
        "matmuls": sorted(
            set(re.findall(r"(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)[\w.:]+", ptx))
        ),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("capability", type=int)
    parser.add_argument("--thorough", action="store_true")
    arguments = parser.parse_args()
    launches = compile_launches(arguments.capability, arguments.thorough)
    json.dump([facts_of(*launch) for launch in launches], sys.stdout)
