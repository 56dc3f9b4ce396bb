import json
import os
import subprocess
import sys

import pytest

# A thread block may use this many bytes of shared memory on the smaller Ampere and Ada cards.
SMALLEST_SHARED_MEMORY = 99 * 1024


@pytest.mark.parametrize("capability", [80, pytest.param(90, marks=pytest.mark.long)])
def test_every_kernel_compiles_in_bfloat16(capability, tmp_path, request):
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.support.compile_kernels", str(capability)],
        cwd=request.config.rootpath,
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
    )
    kernels = json.loads(output)
    assert {kernel["name"] for kernel in kernels} == {
        "_add_and_normalize",
        "_apply_gates",
        "_attend",
        "_merge",
        "_multiply_int8",
        "_normalize_group",
        "_rotate_and_cache",
    }
    for kernel in kernels:
        assert f".target sm_{capability}" in kernel["ptx"]
        if capability == 80:
            assert kernel["shared_bytes"] <= SMALLEST_SHARED_MEMORY
        if kernel["name"] in ("_attend", "_multiply_int8"):
            assert ".f32.bf16.bf16" in kernel["ptx"], "its matmuls do not use the tensor cores"
