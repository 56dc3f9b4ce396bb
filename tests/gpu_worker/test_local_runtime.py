"""The local runtime with a real engine process, driven as a worker would drive it."""

import contextlib
import json
import math
import multiprocessing
import shutil
import threading
from functools import partial
from itertools import count

import psutil
import pytest

from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.options import EngineOptions
from gpu_worker.runtime import engine_process
from gpu_worker.runtime.failures import failure_of
from gpu_worker.runtime.local import LocalRuntime
from gpu_worker.runtime.model_source import ModelSource
from gpu_worker.text.chat_template import ChatTemplate
from gpu_worker.text.generation import Generation
from jobs.batches.output import render
from jobs.metrics.journal import MetricsBuffer
from jobs.model.attempt import Attempt, Claim
from jobs.model.job import WORKER_ERROR, Tier
from jobs.queue.fleet import RELOADING
from tests.support.api_client import chat, endless
from tests.support.faulty_engine import entry
from tests.support.tiny_model import save_tokenizer, save_weights
from tests.support.waiting import eventually

SHORT = chat(max_tokens=4, ignore_eos=True)
LONG = chat("wait" * 25_000)


class Driver:
    def __init__(self, runtime):
        self.runtime, self.numbers, self.wakes, self.progress = runtime, count(), [], []
        self.outcomes, self.crashed, self.declined = {}, set(), set()
        wake, note_progress = (partial(calls.append, None) for calls in (self.wakes, self.progress))
        runtime.start(wake, note_progress, MetricsBuffer(None))

    def submit(self, body, tier=Tier.NORMAL):
        attempt = Attempt(f"job_{next(self.numbers)}", 1)
        self.runtime.submit([Claim(attempt, "tenant", "/v1/chat/completions", tier, body)])
        return attempt

    def until(self, condition):
        def poll():
            output = self.runtime.poll(with_checkpoints=True)
            self.outcomes |= {outcome.attempt: outcome for outcome in output.outcomes}
            self.crashed |= output.crashed
            self.declined |= output.declined
            return condition()

        return eventually(poll, seconds=45, pause=0.005)

    def ended(self, attempt):
        return self.until(lambda: self.outcomes.get(attempt))

    def run(self, body, tier=Tier.NORMAL):
        return self.ended(self.submit(body, tier))

    def wait_until_ready(self):
        self.until(lambda: self.runtime.is_ready)

    def restart(self):
        self.runtime.interrupt()
        self.wait_until_ready()


@pytest.fixture
def start(monkeypatch, tiny_model, tmp_path):
    # A fork server imports torch once, and not for each engine.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["gpu_worker.engine.loading"])
    monkeypatch.setattr(multiprocessing, "get_context", lambda _: context)
    monkeypatch.setattr(engine_process, "_main", partial(entry.main, tmp_path))

    def start(folder=tiny_model, stall_seconds=math.inf):
        source, options = ModelSource("tiny", str(folder)), EngineOptions(device="cpu")
        driver = Driver(
            LocalRuntime(engine_process.EngineProcess(source, options), stall_seconds=stall_seconds)
        )
        started.callback(driver.runtime.stop)
        driver.wait_until_ready()
        return driver

    with contextlib.ExitStack() as started:
        yield start


@pytest.fixture
def gate(monkeypatch):
    """Hold up the template of any conversation that starts with "wait", until the gate is set."""
    gate = threading.Event()

    def render(template, conversation, *more, render=ChatTemplate.render):
        assert not conversation.messages[0].text.startswith("wait") or gate.wait(30)
        return render(template, conversation, *more)

    monkeypatch.setattr(ChatTemplate, "render", render)
    yield gate
    gate.set()


def test_preprocessing_holds_up_only_the_later_jobs_of_its_tier(start, gate):
    driver = start()
    bodies = LONG, LONG, chat("refuse")
    first, aborted, last = (driver.submit(body, Tier.LOW) for body in bodies)
    # Even a short schema can take seconds.
    driver.submit(chat("wait", response_format={"type": "json_object"}, max_tokens=1))
    assert driver.run(SHORT, Tier.HIGH).result
    assert driver.runtime.capacity.held == {Tier.LOW: 3, Tier.NORMAL: 1}

    # The engine is idle, and the worker must not take that for a stall.
    driver.progress.clear()
    driver.until(lambda: len(driver.progress) >= 3)

    driver.runtime.abort([aborted])
    gate.set()
    driver.until(lambda: not driver.runtime.capacity.held)
    assert [each for each in driver.outcomes if each in (first, aborted, last)] == [first, last]
    assert driver.outcomes[first].error["code"] == "context_length_exceeded"


def test_preprocessing_is_not_progress_while_the_engine_has_requests(start):
    driver = start()
    (engine,) = multiprocessing.active_children()
    psutil.Process(engine.pid).suspend()
    driver.submit(SHORT)
    driver.wakes.clear()
    driver.progress.clear()
    driver.submit(chat(response_format={"type": "json_object"}, max_tokens=2))
    driver.until(lambda: driver.wakes)
    assert driver.run(LONG).error
    assert not driver.progress
    engine.kill()


@pytest.mark.parametrize("is_aborted", [False, True])
def test_a_hung_preprocessor_thread_is_replaced(start, gate, caplog, is_aborted):
    def threads():
        return {thread for thread in threading.enumerate() if thread.name == "preprocessor"}

    driver, others = start(stall_seconds=1), threads()
    hung, behind = driver.submit(LONG), driver.submit(SHORT)
    (thread,) = threads() - others
    assert thread.daemon  # Any other thread would hold up the process's exit.
    if is_aborted:
        eventually(driver.runtime._preprocessor._pending[hung].future.running)
        driver.runtime.abort([hung])
    assert driver.ended(behind).result
    assert caplog.text.count(f"Preprocessing the job {hung.job_id} has not ended") == 1

    gate.set()
    driver.until(lambda: not thread.is_alive())
    errors = [outcome.error["code"] for outcome in driver.outcomes.values() if outcome.error]
    assert errors == ([] if is_aborted else [WORKER_ERROR])
    driver.runtime.stop()
    eventually(lambda: threads() <= others)


def test_without_an_engine_nothing_is_offered_and_unstarted_jobs_go_back(start, gate):
    driver = start()
    runtime, running, waiting = driver.runtime, driver.submit(endless()), driver.submit(LONG)
    runtime.interrupt()
    assert (runtime.is_ready, runtime.status.slots, runtime.capacity.slots) == (False, 0, 0)
    assert runtime.unready_reason == runtime.status.unready_reason == RELOADING
    late = driver.submit(SHORT, Tier.HIGH)
    driver.wait_until_ready()
    assert (driver.crashed, driver.declined) == ({running}, {waiting, late})
    assert runtime.status.slots > 0
    assert runtime.status.unready_reason is None

    (engine,) = multiprocessing.active_children()
    engine.kill()
    eventually(lambda: not runtime.is_ready, seconds=30)  # There is no poll meanwhile.


def test_an_unexpected_exception_fails_only_its_job(start, monkeypatch, caplog):
    class Panic(BaseException):
        """This is what a Rust library raises."""

    def failing(method):
        def run(answer, *arguments):
            result = method(answer, *arguments)
            if method.__name__ in answer._body.stop:
                raise Panic
            return result

        return run

    methods = "__init__", "add_output", "take_deltas", "take_checkpoint", "response"
    for name in methods:
        monkeypatch.setattr(Generation, name, failing(getattr(Generation, name)))
    driver = start()
    neighbour = driver.submit(endless())
    bodies = [SHORT | {"stop": name, "n": 2} for name in methods if name != "take_checkpoint"]
    bodies += [endless(stop="take_checkpoint"), SHORT | {"seed": 667}]
    bodies += [SHORT | {"stop": "add_output", "max_tokens": 1}]
    bodies += [SHORT | {"stop": "__init__", "choice": ["a", "b"], "ignore_eos": False}]
    assert {driver.run(body).error["code"] for body in bodies} == {WORKER_ERROR}
    assert caplog.text.count("Traceback") == len(bodies) - 1  # The engine logs its own.
    assert driver.run(SHORT).result
    assert driver.runtime.capacity.held == {Tier.NORMAL: 1}
    assert neighbour not in {*driver.outcomes, *driver.crashed}


def test_a_hung_load_is_replaced(start, tmp_path, caplog):
    driver = start(stall_seconds=1)
    caplog.clear()
    (tmp_path / "hang").touch()
    driver.runtime.interrupt()
    driver.until(lambda: "Loading has made no progress" in caplog.text)
    assert driver.runtime.status.slots == 0
    driver.wait_until_ready()
    assert driver.run(SHORT).result


@pytest.mark.long
def test_a_slow_load_is_left_alone(start, tmp_path, caplog):
    save_weights(folder := tmp_path / "deep", num_hidden_layers=8)
    save_tokenizer(folder)
    driver = start(folder, stall_seconds=3)
    caplog.clear()
    (tmp_path / "slow").touch()
    driver.restart()
    assert "no progress" not in caplog.text


def test_a_restarted_engine_never_serves_other_weights(start, tiny_model, tmp_path):
    first, second = (shutil.copytree(tiny_model, tmp_path / name) for name in "12")
    save_weights(second, initializer_range=0.3)
    (link := tmp_path / "current").symlink_to(first)
    driver = start(link)
    before = driver.run(SHORT).result

    link.unlink()
    link.symlink_to(second)
    driver.restart()
    after = driver.run(SHORT).result
    assert all(before[key] == after[key] for key in ("choices", "system_fingerprint"))

    shutil.copy(second / "model.safetensors", first)
    with pytest.raises(SetupError, match="have changed since this worker first read them"):
        driver.restart()


def test_the_folder_is_not_needed_after_loading(start, tiny_model, tmp_path):
    driver = start(folder := shutil.copytree(tiny_model, tmp_path / "model"))
    (engine,) = multiprocessing.active_children()
    assert not [m for m in psutil.Process(engine.pid).memory_maps() if str(folder) in m.path]
    shutil.rmtree(folder)
    outcome = driver.run(chat(choice=["yes", "no"], logprobs=True))
    assert outcome.result["choices"][0]["message"]["content"] in ("yes", "no")


def test_a_batch_reports_an_unexpected_exception_as_a_server_error():
    error = failure_of(Attempt("job_1", 1), ZeroDivisionError()).error
    response = json.loads(render("job_1", '"a"', "failed", None, json.dumps(error)))["response"]
    assert (response["status_code"], response["body"]["error"]["type"]) == (500, "server_error")
