import json
import os
import subprocess
import sys

import pytest

# A program may use this many bytes of shared memory. Ampere's smaller cards have as little as Ada.
SHARED_MEMORY = {80: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}
KERNELS = {
    *("_add_and_normalize", "_apply_gates", "_normalize_groups", "_rotate_and_cache"),
    *("_attend", "_merge", "_multiply", "_route", "_sort_slots", "_add_parts"),
    *("_penalize", "_sample", "_round_row"),
}


@pytest.mark.parametrize(
    ("capability", "flags"),
    [(89, []), *(pytest.param(n, ["--thorough"], marks=pytest.mark.long) for n in SHARED_MEMORY)],
    ids=str,
)
def test_every_kernel_compiles_without_spills(capability, flags, tmp_path, request):
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.support.compile_kernels", str(capability), *flags],
        cwd=request.config.rootpath,
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
    )
    kernels = json.loads(output)
    assert {kernel["name"] for kernel in kernels} == KERNELS | ({"_advance"} if flags else set())
    for kernel in kernels:
        assert kernel["target"].startswith(f"sm_{capability}")
        assert kernel["spilled_bytes"] == 0, kernel
        assert not kernel["lost_assignments"], kernel
        assert kernel["shared_bytes"] <= SHARED_MEMORY[capability], kernel
        if kernel["name"] in ("_attend", "_multiply"):
            assert kernel["matmuls"], "its matmuls do not use the tensor cores"
            # Heads of 512 leave no shared memory for a second block of keys.
            assert kernel["is_pipelined"] or kernel["constants"]["HEAD_DIM"] == 512, kernel
        if kernel["name"] == "_multiply":
            assert not kernel["leaves_register_operands_in_flight"], kernel
    head_sizes = {k["constants"]["HEAD_DIM"] for k in kernels if k["name"] == "_attend"}
    assert head_sizes >= ({64, 128, 256} if flags else {128, 256})
    instructions = " ".join(name for kernel in kernels for name in kernel["matmuls"])
    assert ("e4m3" in instructions or "f8f6f4" in instructions) == (capability >= 89)
