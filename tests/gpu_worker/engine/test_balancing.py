"""Before int4 rounds a layer, it evens out the columns of its value matrix."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from gpu_worker.engine.backends.cpu.backend import CpuBackend
from gpu_worker.engine.models import matrices
from tests.support.engines import load_model, next_logits
from tests.support.tiny_model import SMALL, save_weights


def logits(folder, scheme):
    model = load_model(folder, CpuBackend(torch.float32), quantize=scheme)
    return next_logits(model, [list(range(5, 5 + length)) for length in (3, 20, 40)])


def save_with_outliers(folder):
    """Save a model in which some inputs of attention are large, and their weights are small."""
    save_weights(folder, **SMALL)
    weights, factors = load_file(folder / "model.safetensors"), torch.tensor([30.0, 1, 1, 1] * 16)
    for name, weight in weights.items():
        if name.endswith("input_layernorm.weight"):
            weights[name] = weight * factors
        elif name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            weights[name] = weight / factors
    save_file({name: weight.clone() for name, weight in weights.items()}, folder / "changed")
    (folder / "changed").replace(folder / "model.safetensors")


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "phi3", "gemma3_text"])
def test_balancing_alone_changes_no_logit(tmp_path, monkeypatch, model_type):
    save_weights(tmp_path, **SMALL, model_type=model_type)
    monkeypatch.setattr(matrices, "quantize", lambda weight, _: weight)
    torch.testing.assert_close(
        logits(tmp_path, "int4"), logits(tmp_path, "none"), atol=1e-4, rtol=0
    )


def test_balancing_saves_the_small_weights_of_large_inputs(tmp_path, monkeypatch):
    save_with_outliers(tmp_path)
    exact, balanced = logits(tmp_path, "none"), logits(tmp_path, "int4")
    monkeypatch.setattr(matrices, "MAX_BALANCING", 1)
    assert (balanced - exact).norm() < 0.75 * (logits(tmp_path, "int4") - exact).norm()
