"""Compiles, without a GPU, each kernel that the Triton backend launches for Llama and Gemma.

`python -m tests.support.compile_kernels 80` prints what was built for sm_80, as JSON. This needs
its own process, because a Triton kernel is defined for either the interpreter or the compiler.
"""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.gpu.plan import LLAMA_8B
from gpu_worker.engine.backends import self_check
from gpu_worker.engine.backends.gpu.backend import TritonBackend
from gpu_worker.engine.config.families import FAMILIES


def compile_launches(capability):
    fake_driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(fake_driver)
    compiled, run = {}, triton.JITFunction.run

    def compile_only(function, *arguments, **options):
        kernel = run(function, *arguments, **options | {"warmup": True})
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    # With one multiprocessor a decode is not split among programs, and with 132 it is.
    for multiprocessors, weight_dtype in ((1, None), (132, torch.int8)):
        backend = TritonBackend(torch.device("cpu"), torch.bfloat16, weight_dtype)
        backend.multiprocessors = multiprocessors
        list(self_check._results(backend, LLAMA_8B, self_check.STEPS, backend.dtype))
    gemma = FAMILIES["Gemma3ForCausalLM"]
    gemma_shape = replace(LLAMA_8B, family=gemma, windows={0: 512}, head_dim=256, num_heads=16)
    list(self_check._results(backend, gemma_shape, self_check.STEPS, backend.dtype))
    return compiled.values()


if __name__ == "__main__":
    facts = [
        {"name": k.name, "shared_bytes": k.metadata.shared, "ptx": k.asm["ptx"]}
        for k in compile_launches(int(sys.argv[1]))
        if k.asm["cubin"]
    ]
    json.dump(facts, sys.stdout)
