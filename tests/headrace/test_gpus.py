import textwrap

import pytest

from gpu_worker.engine.hardware import machine
from gpu_worker.runtime.model_source import ModelSource
from headrace.engines import start_engines
from headrace.inference_options import InferenceOptions
from tests.support.api_client import chat


def test_each_model_gets_an_engine_on_each_gpu(monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import torch; torch.cuda.device_count = lambda: 2")
    # The GPUs are counted in a child process, which loads the patch above from this path.
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(machine, "has_gpu_driver", lambda: True)
    sources = [ModelSource(name, str(tmp_path)) for name in "ab"]
    with start_engines(sources, InferenceOptions()) as engines:
        started = [
            (e.source.name, e.options.device, e.options.gpu_memory_fraction) for e in engines
        ]
    assert started == [(name, device, 0.45) for device in ("cuda:0", "cuda:1") for name in "ab"]


@pytest.mark.long
@pytest.mark.parametrize("error", ["OutOfMemoryError", "AcceleratorError"])
def test_a_fault_in_a_step_restarts_the_engine_and_its_job(headrace, tiny_model, tmp_path, error):
    fault = tmp_path / "fault"
    raise_once = f"""
        import pathlib
        import torch
        from gpu_worker.engine.executor.model_runner import ModelRunner

        def forward(runner, *step, forward=ModelRunner.forward, fault=pathlib.Path({str(fault)!r})):
            if fault.exists():
                fault.unlink()
                raise torch.{error}("injected")
            return forward(runner, *step)

        ModelRunner.forward = forward
    """
    (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(raise_once))
    options = ("--port", 0, "--model", tiny_model, "--data-dir", tmp_path)
    server = headrace("serve", *options, env={"PYTHONPATH": str(tmp_path)})
    client = server.client()
    fault.touch()  # Arm the fault only now, or it would hit the engine's warm-up and not the job.
    job = client.run(chat(max_tokens=3))
    assert (job["status"], job["attempts"]) == ("completed", 2)
    assert f"{error}: injected" in server.output


@pytest.mark.gpu
def test_a_job_on_a_gpu(headrace, tiny_model, tmp_path):
    options = ("--port", 0, "--model", tiny_model, "--data-dir", tmp_path)
    server = headrace("serve", *options, "--device", "auto", "--gpu-memory-fraction", 0.3)
    assert server.client().run(chat(max_tokens=30))["status"] == "completed"
    server.wait_for(r"device cuda:0 .*backend (flash|triton), .*CUDA graphs")
