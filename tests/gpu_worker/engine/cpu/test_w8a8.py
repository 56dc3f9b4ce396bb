"""With byte instructions, w8a8 rounds each group of 64 activations to 8 bits."""

import pytest
import torch
import torch.nn.functional as F

from gpu_worker.engine.backends._cpu_kernels import Gate, Matrix, Program, instruction_sets
from gpu_worker.engine.backends.cpu.backend import CpuBackend
from gpu_worker.engine.backends.quantization import quantize
from gpu_worker.engine.config.spec import ExpertsSpec

GROUP = 64


@pytest.fixture
def backend(instruction_set):
    if not instruction_sets()[instruction_set].multiplies_bytes:
        pytest.skip("these kernels multiply 16-bit activations instead")
    return CpuBackend(torch.bfloat16, instruction_set)


def rounded(x):
    groups = F.pad(x, (0, -x.shape[1] % GROUP)).view(-1, GROUP)
    return quantize(groups, "w8a8").dequantize().view(len(x), -1)[:, : x.shape[1]]


def whole_numbers(rows, depth):
    """Return activations that lie far from any tie, with a different scale in each group."""
    x = torch.randint(-127, 128, (rows, depth)) + torch.rand(rows, depth) * 0.6 - 0.3
    x.clamp_(-127, 127)[:, ::GROUP] = 127
    return x * (torch.rand(rows, depth) + 0.1)[:, ::GROUP].repeat_interleave(GROUP, 1)[:, :depth]


@pytest.mark.parametrize(("columns", "depth"), [(32, 16), (259, 208), (48, 576)])
def test_the_product_is_that_of_the_rounded_operands(backend, columns, depth):
    weight, bias = quantize(torch.randn(columns, depth) / 100, "w8a8"), torch.randn(columns)
    matmul = backend.biased(weight, bias)
    for rows in (*range(1, 35), 130):
        x = whole_numbers(rows, depth)
        expected = F.linear(rounded(x), weight.dequantize(), bias)
        torch.testing.assert_close(matmul(x), expected, atol=1e-4, rtol=1e-4)


def test_an_outlier_coarsens_only_its_own_group(backend):
    weight, x = torch.randn(32, 512), torch.randn(1, 512)
    weight[:, :GROUP], x[0, 5] = 0, 1e4
    weight = quantize(weight, "w8a8")
    expected = F.linear(x, weight.dequantize())
    assert (backend.matrix(weight)(x) - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("rows", [3, 20])
def test_extreme_values_zeros_and_nans_stay_in_their_rows(backend, rows):
    weight, x = torch.ones(32, 256) * torch.tensor([[1], [-1]] * 16), -torch.ones(rows, 256)
    x[1], x[2, 200] = 0, torch.nan
    out = backend.matrix(quantize(weight, "w8a8"))(x)
    torch.testing.assert_close(out, F.linear(x, weight), equal_nan=True)


def test_experts_give_what_their_own_matrices_give(backend):
    spec = ExpertsSpec(
        layers=frozenset(),
        count=2,
        per_token=1,
        intermediate_size=16,
        normalizes_router_weights=True,
    )
    gate_ups, downs = (
        [quantize(torch.randn(shape), "w8a8") for _ in range(2)] for shape in ((32, 48), (48, 16))
    )
    x = torch.randn(40, 48)
    x[:, 0], x[:, 1] = torch.arange(40) % 3 - 0.5, 0
    first, second = (
        backend.matrix(down)(backend.gated(gate_up)(x))
        for gate_up, down in zip(gate_ups, downs, strict=True)
    )
    mixed = backend.experts(spec, "silu", torch.eye(2, 48), gate_ups, downs)(x)
    assert mixed.equal(torch.where(x[:, :1] > 0, first, second))


def test_float32_and_other_cpus_round_only_the_weights(instruction_set):
    has_bytes = instruction_sets()[instruction_set].multiplies_bytes
    weight, x = torch.randn(32, 64), torch.randn(5, 64)
    for dtype, differs in ((torch.float32, False), (torch.bfloat16, has_bytes)):
        backend = CpuBackend(dtype, instruction_set)
        int8, w8a8 = (backend.matrix(quantize(weight, each))(x) for each in ("int8", "w8a8"))
        assert int8.equal(w8a8) != differs


def test_kernels_without_byte_instructions_refuse_bytes():
    panels, x = torch.zeros(2, 256, dtype=torch.uint8).numpy(), torch.zeros(1, 16).numpy()
    program = Program(instruction_sets()["portable"])
    program.linear(Matrix(panels, torch.ones(32).numpy(), 16, Gate.none), x, x.copy())
    with pytest.raises(ValueError, match="cannot multiply bytes"):
        program.run(1, None)
