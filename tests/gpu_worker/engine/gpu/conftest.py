import sys

import pytest
import torch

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
