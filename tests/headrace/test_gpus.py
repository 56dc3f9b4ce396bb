import textwrap

import pytest

from gpu_worker.runtime.model_source import ModelSource
from headrace.inference_options import InferenceOptions
from headrace.options import QueueOptions, StorageOptions
from headrace.process import Process
from tests.support.api_client import chat


def test_serve_starts_a_worker_for_each_model_on_each_gpu(monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import torch; torch.cuda.device_count = lambda: 2")
    # The GPUs are counted in a child process, which loads the patch above from this path.
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    process, added = Process(StorageOptions(data_dir=tmp_path), QueueOptions()), []
    monkeypatch.setattr(process, "add_worker", lambda *worker: added.append(worker))
    process.add_workers([ModelSource(name, name) for name in "ab"], InferenceOptions())
    assert [(source.name, i.device, i.gpu_memory_fraction) for source, i in added] == [
        (name, device, 0.45) for device in ("cuda:0", "cuda:1") for name in "ab"
    ]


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
