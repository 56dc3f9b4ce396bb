"""The Triton matmul, where it rounds its activations to 8 bits or splits its depth."""

from dataclasses import replace

import pytest
import torch

from gpu_worker.engine.backends.gpu.backend import TritonBackend
from gpu_worker.engine.backends.quantization import quantize
from gpu_worker.engine.hardware.devices import Card
from tests.support.quantized import random_weight


@pytest.mark.parametrize("rows", [3, pytest.param(300, marks=pytest.mark.long)])
@pytest.mark.parametrize(
    ("value_type", "group_size", "capability", "rounds"),
    [
        ("int8", 0, (8, 0), True),
        ("int8", 0, (7, 5), False),
        ("fp8", 0, (8, 6), False),
        ("fp8", 0, (8, 9), True),
        ("fp8", 128, (9, 0), True),
        ("fp8", 16, (9, 0), False),
    ],
)
def test_activations_are_rounded_only_where_the_tensor_cores_take_them(
    interpreter, exact_fp8, value_type, group_size, capability, rounds, rows
):
    torch.manual_seed(0)
    backend = TritonBackend(torch.device("cpu"), torch.float16)
    backend.card = Card(capability)
    weight = replace(random_weight(70, 320, value_type, group_size), rounds_activations=True)
    x = (torch.randn(rows, 320) * torch.logspace(-1, 1, rows).unsqueeze(1)).half()
    rounded = quantize(x, "fp8" if value_type == "fp8" else "w8a8").dequantize()
    actual = backend.matrix(weight)(x).float()
    errors = [
        (actual - each @ weight.dequantize().T).norm() / actual.norm()
        for each in (rounded, x.float())
    ]
    assert [bool(error < 1.5e-3) for error in errors] == [rounds, not rounds]


@pytest.mark.parametrize("value_type", ["int4", "int8"])
def test_programs_that_share_a_tile_cover_its_depth_once(device, value_type):
    torch.manual_seed(0)
    backend, depth = TritonBackend(device, torch.float16), 1168
    backend.card = Card((9, 0), 132)
    weight, x = random_weight(70, depth, value_type, 32, zeros=True), torch.randn(3, depth).half()
    matrix = backend.matrix(weight)
    assert matrix.stack._tile_shape(3, x).splits == 4
    actual, expected = matrix(x.to(device)).cpu(), x.float() @ weight.dequantize().T
    assert (actual - expected).norm() / expected.norm() < 1.5e-3
