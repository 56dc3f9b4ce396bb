from types import SimpleNamespace

import pytest
import torch

from gpu_worker.engine.backends._cpu_kernels import instruction_sets
from gpu_worker.engine.backends.cpu.backend import CpuBackend
from gpu_worker.engine.backends.quantization import QuantizedWeight, quantize
from gpu_worker.engine.backends.reference import ReferenceBackend


@pytest.fixture(params=[torch.int16, torch.int8], ids=str)
def backends(request, instruction_set):
    """Return a CPU backend with integer weights, and a reference backend to compare it with.

    For int16 the reference keeps the original weights. For int8 both get the same rounded ones.
    """
    scheme = "int8" if request.param == torch.int8 else "none"

    def rounding(backend):
        return SimpleNamespace(
            matrix=lambda weight: backend.matrix(quantize(weight, scheme)),
            gated=lambda *halves: backend.gated(quantize(torch.cat(halves), scheme)),
        )

    native = CpuBackend(torch.bfloat16, instruction_set, torch.int16)
    return rounding(native), rounding(ReferenceBackend(torch.device("cpu"), torch.float32))


def relative_error(actual, expected):
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@pytest.mark.parametrize(("columns", "depth"), [(32, 16), (259, 96), (1100, 48), (48, 14336)])
def test_integer_matmul_is_more_accurate_than_bfloat16_activations(backends, columns, depth):
    weight = torch.randn(columns, depth).bfloat16()
    native, reference = (backend.matrix(weight) for backend in backends)
    x = torch.randn(130, depth) * torch.logspace(-6, 6, 130).unsqueeze(1)
    expected = reference(x)
    rounded = relative_error(reference(x.bfloat16().float()), expected)
    for rows in (*range(1, 15), 130):
        assert relative_error(native(x[:rows]), expected[:rows]) < rounded
    indices = torch.tensor([columns - 1, 0, 17], dtype=torch.int32)
    assert relative_error(native.rows(indices), reference.rows(indices)) < 1e-3


def test_gated_matmul_matches_the_reference(backends):
    gate, up, x = torch.randn(112, 96) / 10, torch.randn(112, 96), torch.randn(7, 96)
    assert relative_error(*(backend.gated(gate, up)(x) for backend in backends)) < 1e-3


@pytest.mark.parametrize("copies", [1, 3])
@pytest.mark.parametrize("depth", [16, 4096, 65536])
def test_the_largest_sums_do_not_overflow(backends, depth, copies):
    """Make the integer sums as large as possible, with inputs that are parallel to the weights.

    Quantization scales are powers of two, so the weight vectors are scaled by 0.999 and 1.001 to
    test both sides of the point at which a scale doubles.
    """
    spread, spike = torch.ones(depth), torch.eye(1, depth)[0]
    x = torch.stack([spread, -spread, spike, -spike])
    # Winograd's kernel, which takes many rows, adds an activation to the weight two depths on.
    weight = torch.cat([x * 0.999, x * 1.001, x.roll(2, 1) * 0.999])
    x = x.repeat(copies, 1)
    assert relative_error(*(backend.matrix(weight)(x) for backend in backends)) < 1e-2


def test_zeros_give_zeros_and_a_nan_stays_in_its_row(backends):
    weight, x = torch.randn(32, 16), torch.randn(3, 16)
    weight[5], x[0], x[1, 3] = 0, 0, torch.nan
    out = backends[0].matrix(weight)(x)
    assert (out[0].any(), out[1].isnan().all(), out[2].isnan().any(), out[2, 5]) == (0, 1, 0, 0)


@pytest.mark.skipif("avx512_winograd" not in instruction_sets(), reason="needs AVX-512 with BF16")
@pytest.mark.parametrize("scheme", ["none", "int8"])
def test_winograds_kernel_gives_the_bits_of_the_plain_one(scheme):
    weight, x = quantize(torch.randn(75, 320), scheme), torch.randn(130, 320)
    winograd, plain = (
        CpuBackend(torch.bfloat16, name, torch.int16).matrix(weight)
        for name in ("avx512_winograd", "avx512_bf16")
    )
    for rows in (*range(1, 26), 130):
        assert winograd(x[:rows]).equal(plain(x[:rows]))


@pytest.mark.parametrize(("value_type", "value"), [("int4", 7), ("int8", 127)])
@pytest.mark.parametrize("rows", [1, 13])
def test_the_largest_sums_of_a_group_do_not_overflow(instruction_set, value_type, value, rows):
    depth = 65536
    values, zeros = (
        torch.full((32, n), v, dtype=torch.int8) for n, v in ((depth, value), (1, ~value))
    )
    weight = QuantizedWeight(
        value_type, values, torch.ones(32, 1), zeros, torch.zeros(depth).long()
    )
    out = CpuBackend(torch.bfloat16, instruction_set).matrix(weight)(torch.ones(rows, depth))
    torch.testing.assert_close(out, torch.full((rows, 32), (2.0 * value + 1) * depth))
