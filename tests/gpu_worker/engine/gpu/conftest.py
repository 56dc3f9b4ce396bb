import sys

import pytest
import torch

from tests.support import flash_double as double


@pytest.fixture
def device():
    """The GPU if there is one. Otherwise Triton's kernels run in its interpreter."""
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture
def interpreter():
    if torch.cuda.is_available():
        pytest.skip("it needs Triton's interpreter; set CUDA_VISIBLE_DEVICES to nothing")


@pytest.fixture
def flash_double(interpreter, monkeypatch):
    """Stands in for flash-attn."""
    monkeypatch.setitem(sys.modules, "flash_attn", double)
    yield double
    sys.modules.pop("gpu_worker.engine.backends.gpu.flash", None)  # it has bound the double's names
