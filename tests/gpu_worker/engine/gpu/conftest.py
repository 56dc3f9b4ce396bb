import sys

import pytest
import torch
import triton.language as tl
import triton.runtime.interpreter as interpreter_module

from tests.support import flash_double as double


@pytest.fixture
def device():
    """Return the GPU if there is one. Otherwise return the CPU, where Triton interprets kernels."""
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture
def interpreter():
    if torch.cuda.is_available():
        pytest.skip("it needs Triton's interpreter; set CUDA_VISIBLE_DEVICES to nothing")


@pytest.fixture
def flash_double(interpreter, monkeypatch):
    """Replace the flash_attn module with a test double."""
    monkeypatch.setitem(sys.modules, "flash_attn", double)
    yield double
    # The flash backend imported the double's functions, so make the next test import it afresh.
    sys.modules.pop("gpu_worker.engine.backends.gpu.flash", None)


@pytest.fixture
def exact_fp8(monkeypatch):
    """Have torch round to FP8 in Triton's interpreter, whose own cast is sometimes wrong."""
    convert = interpreter_module._convert_float

    def convert_exactly(values, source, target, rounding):
        if target == tl.float8e4nv:
            return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        if source == tl.float8e4nv and target == tl.float16:
            return torch.tensor(values).view(torch.float8_e4m3fn).half().numpy()
        return convert(values, source, target, rounding)

    monkeypatch.setattr(interpreter_module, "_convert_float", convert_exactly)
