from gpu_worker.answer import LoadedModel
from gpu_worker.engine_process import Report
from gpu_worker.intake import Intake
from gpu_worker.tokenizer import Tokenizer
from gpu_worker.workload import Workload
from jobs.claims import Attempt, Claim
from jobs.ids import new_id
from jobs.job import Priority
from tests.support.queue import MODEL


def test_high_goes_before_normal_before_low_and_only_as_many_as_there_is_room_for(queue):
    low, first, high, second = (
        queue.submit(priority=p) for p in ("low", "normal", "high", "normal")
    )
    claims = queue.add_worker()
    queue.dispatcher.top_up()
    intake = Intake(queue.broker, claims, MODEL)
    taken = [{claim.attempt.job_id for claim in intake.take(room)} for room in (1, 1, 5)]
    assert taken == [{high}, {first}, {second, low}]
    assert not intake.is_due
    intake.expect_jobs()
    assert intake.is_due


def test_a_worker_takes_few_jobs_beyond_those_that_its_engine_runs(tiny_model):
    model, workload = LoadedModel(MODEL, "fp_1", Tokenizer(tiny_model, 100), 100), Workload()
    workload.slots = 10

    def fill():
        room = workload.room
        for _ in range(room):
            claim = Claim(
                Attempt(new_id("job_"), 1), "t", "/v1/completions", Priority.LOW, {"prompt": "x"}
            )
            workload.add(claim, model)
        return room

    taken = []
    for num_running in (0, 0, 4, 4, 8, 10):
        workload.apply(Report([], {}, num_running))
        taken.append(fill())
    assert taken == [4, 0, 4, 0, 2, 0]
