"""Builds and validates the Kubernetes manifests and parses their commands, with no cluster."""

import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import typer
import yaml

from headrace.cli import app
from jobs.monitoring.snapshot import ModelSnapshot
from tests.support.servers import program

FOLDER = Path(__file__).parents[2] / "deploy/kubernetes"


@pytest.fixture(scope="module")
def objects():
    built = subprocess.check_output([program("kubectl"), "kustomize", FOLDER])
    return list(yaml.safe_load_all(built))


def of_kind(objects, *kinds):
    return [each for each in objects if each["kind"] in kinds]


@pytest.mark.parametrize("version", ["1.32", "1.35"])
def test_the_manifests_are_valid(objects, version):
    builtin = [each for each in objects if not each["apiVersion"].startswith("keda.sh/")]
    assert len(builtin) == 10
    for each in builtin:
        kubernetes_validate.validate(each, version, strict=True)


def test_each_pod_runs_a_command_that_takes_its_settings_and_answers_its_probes(objects):
    (config,), commands = of_kind(objects, "ConfigMap"), typer.main.get_command(app).commands
    known = {option.envvar for command in commands.values() for option in command.params}
    assert config["data"].keys() <= known
    for workload in of_kind(objects, "Deployment", "Job"):
        pod = workload["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        name, *arguments = container["args"]
        arguments += ["--model", "m"] * (name == "worker")
        given = commands[name].make_context(name, arguments).params
        assert pod["enableServiceLinks"] is False
        assert {"configMapRef": {"name": config["metadata"]["name"]}} in container["envFrom"]
        ports = [port["containerPort"] for port in container.get("ports", [])]
        assert ports == [given[option] for option in ("port", "health_port") if option in given]
        assert given.get("grace_seconds", -1) < pod.get("terminationGracePeriodSeconds", 0)


def test_the_workers_get_the_hugging_face_token_if_there_is_one(objects):
    (worker,) = (d for d in of_kind(objects, "Deployment") if "worker" in d["metadata"]["name"])
    (container,) = worker["spec"]["template"]["spec"]["containers"]
    secret = {"name": "huggingface", "key": "HF_TOKEN", "optional": True}
    assert {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": secret}} in container["env"]


def test_keda_reads_the_signal_of_the_workers_model(objects):
    (scaled,), (service,), (config,) = (
        of_kind(objects, k) for k in ("ScaledObject", "Service", "ConfigMap")
    )
    (trigger,), where = scaled["spec"]["triggers"], service["metadata"]
    assert (
        trigger["metadata"]["url"] == f"http://{where['name']}.{where['namespace']}.svc/v1/queues"
    )
    query, _, field = trigger["metadata"]["valueLocation"].rpartition(".")
    assert query == f'models.#(model=="{config["data"]["HEADRACE_MODEL"]}")'
    assert field in ModelSnapshot.model_fields
    assert scaled["spec"]["scaleTargetRef"]["name"] in [
        d["metadata"]["name"] for d in of_kind(objects, "Deployment")
    ]
