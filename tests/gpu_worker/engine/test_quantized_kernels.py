"""Every backend multiplies by a quantised matrix, or by experts, as by their dequantised values."""

import pytest
import torch

from gpu_worker.engine.backends._cpu_kernels import instruction_sets
from gpu_worker.engine.backends.cpu.backend import CpuBackend
from gpu_worker.engine.backends.quantization import concatenate, quantize, to_dense
from gpu_worker.engine.backends.reference import ReferenceBackend
from gpu_worker.engine.config.spec import ExpertsSpec
from tests.support.engines import backend_named
from tests.support.quantized import random_weight

REFERENCE = ReferenceBackend(torch.device("cpu"), torch.float32)
BACKENDS = [
    "reference",
    "triton",
    *(
        f"{name} {dtype}"
        for name in instruction_sets()
        for dtype in ("float32", "bfloat16", "int16")
    ),
]
FORMS = {
    "int4": {"value_type": "int4", "group_size": 32, "dtype": torch.bfloat16},
    "int4, zeros, a short last group": {"value_type": "int4", "group_size": 128, "zeros": True},
    "int4, scattered": {"value_type": "int4", "group_size": 64, "zeros": True, "scattered": True},
    "int4 by row": {"value_type": "int4", "group_size": 0, "dtype": torch.float32},
    "int8 by row": {"value_type": "int8", "group_size": 0},
    "int8 by row, zeros": {"value_type": "int8", "group_size": 0, "zeros": True},
    "int8, groups of 48": {"value_type": "int8", "group_size": 48, "zeros": True},
    "fp8 by row": {"value_type": "fp8", "group_size": 0, "dtype": torch.float32},
    "fp8, groups": {"value_type": "fp8", "group_size": 128},
}


@pytest.fixture(params=BACKENDS)
def backend(request):
    torch.manual_seed(0)
    if request.param in ("reference", "triton"):
        return backend_named(request.param)
    name, weight_dtype = request.param.split()
    dtype = torch.float32 if weight_dtype == "float32" else torch.bfloat16
    return CpuBackend(dtype, name, getattr(torch, weight_dtype))


def assert_close(backend, function, expected, x):
    tolerance = 1.5e-2 if backend.weight_dtype == torch.bfloat16 else 3e-3
    errors = (function(x.to(backend.device)).cpu() - expected(x)).norm(dim=1)
    assert (errors <= tolerance * expected(x).norm(dim=1)).all()


@pytest.mark.parametrize("form", FORMS)
def test_matrices_give_the_products_of_their_values(backend, form):
    weight = random_weight(96, 320, **FORMS[form])
    dense, bias = weight.dequantize(), torch.randn(75)
    for rows in (0, 1, 40):
        x = torch.randn(rows, 320)
        assert_close(
            backend, backend.biased(weight[:75], bias), REFERENCE.biased(dense[:75], bias), x
        )
    assert_close(backend, backend.gated(weight), REFERENCE.gated(dense), x)


@pytest.mark.parametrize(
    "form", ["int4, zeros, a short last group", "int4, scattered", "fp8, groups"]
)
def test_a_shard_may_begin_and_end_inside_a_group(backend, form):
    weight, x = random_weight(40, 320, **FORMS[form]), torch.randn(5, 176)
    expected = REFERENCE.matrix(weight.dequantize()[:, 48:224])
    assert_close(backend, backend.matrix(weight[:, 48:224]), expected, x)


@pytest.mark.parametrize(
    ("form", "rows", "normalizes"),
    [(None, 1, True), (None, 45, False), ("int4, scattered", 7, True), ("int8 by row", 7, True)],
)
def test_fused_experts_give_the_sum_of_the_chosen_mlps(backend, form, rows, normalizes):
    spec = ExpertsSpec(
        layers=frozenset(),
        count=6,
        per_token=3,
        intermediate_size=32,
        normalizes_router_weights=normalizes,
    )

    def stack(*shape):
        if form is None:
            return [torch.randn(shape) / 8 for _ in range(spec.count)]
        return [random_weight(*shape, **FORMS[form]) for _ in range(spec.count)]

    # Whole numbers keep rounding from changing the choice. No token chooses expert 4.
    x, router = torch.randn(rows, 128), torch.eye(6, 128)
    x[:, :6], x[:, 4] = torch.rand(rows, 6).argsort(1), -9
    stacks = stack(64, 128), stack(128, 32)
    expected = REFERENCE.experts(spec, "silu", router, *([*map(to_dense, s)] for s in stacks))
    assert_close(backend, backend.experts(spec, "silu", router, *stacks), expected, x)


@pytest.mark.parametrize(
    ("scheme", "error"), [("int8", 0.01), ("w8a8", 0.01), ("fp8", 0.04), ("int4", 0.09)]
)
def test_each_scheme_rounds_to_its_nearest_values(scheme, error):
    weight = torch.randn(1100, 80, generator=torch.Generator().manual_seed(0)).bfloat16()
    weight[3], weight[4, :32] = 0, 2
    rounded = quantize(weight, scheme).dequantize()
    assert 0 < (rounded - weight).norm() / weight.float().norm() < error
    assert not rounded[3].any()
    torch.testing.assert_close(rounded[4, :32], torch.full((32,), 2.0), atol=0.1, rtol=0)


def test_matrices_that_are_quantised_differently_are_joined_by_their_values(caplog):
    parts = [random_weight(8, 64, "int4", 32, scattered=True) for _ in range(2)]
    for other in (parts[1], torch.ones(8, 64), random_weight(8, 64, "int8", 32)):
        assert concatenate([parts[0], other]).equal(
            torch.cat([parts[0].dequantize(), to_dense(other)])
        )
    assert "quantised differently" in caplog.text
