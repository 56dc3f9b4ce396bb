import pytest
import torch

from gpu_worker.engine.backends._cpu_kernels import instruction_sets
from gpu_worker.engine.backends.cpu.backend import CpuBackend
from tests.support.engines import load_model


@pytest.fixture(autouse=True)
def two_threads():
    torch.manual_seed(0)
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.fixture(params=list(instruction_sets()))
def instruction_set(request):
    return request.param


@pytest.fixture(params=["float32", "bfloat16"])
def backend(request, instruction_set):
    return CpuBackend(getattr(torch, request.param), instruction_set)


@pytest.fixture(params=["float32", "bfloat16", "int16", "int8", "int4", "w8a8", "int8 cache"])
def any_model(request, instruction_set, tiny_model):
    dtype = torch.float32 if request.param == "float32" else torch.bfloat16
    if request.param == "int8 cache":
        return load_model(tiny_model, CpuBackend(dtype, instruction_set, kv_dtype=torch.int8))
    if request.param in ("int8", "int4", "w8a8"):
        return load_model(tiny_model, CpuBackend(dtype, instruction_set), quantize=request.param)
    return load_model(tiny_model, CpuBackend(dtype, instruction_set, getattr(torch, request.param)))
