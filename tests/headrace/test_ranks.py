"""A tensor-parallel worker whose ranks die or hang loses no job, and leaves no process."""

import pytest

from tests.support.api_client import chat, text_of
from tests.support.servers import has_ended
from tests.support.tiny_encoder import save_encoder
from tests.support.waiting import eventually

BODY = chat(max_tokens=60, ignore_eos=True)


@pytest.mark.parametrize(
    ("rank", "fault"),
    [
        (1, "kill"),
        pytest.param(0, "kill", marks=pytest.mark.long),
        pytest.param(1, "suspend", marks=pytest.mark.long),
    ],
)
def test_a_lost_rank_restarts_the_whole_engine_and_its_jobs_resume(
    headrace, tiny_model, tmp_path, faults, rank, fault
):
    options = ("--model", tiny_model, "--tensor-parallel", 2, "--dtype", "float32")
    timing = ("--stall-seconds", 8) if fault == "suspend" else ()
    server = headrace(
        "serve", "--port", 0, "--data-dir", tmp_path, *options, *timing, env=faults.env
    )
    client = server.client()
    expected, first = text_of(client.run(BODY)), server.engines()
    assert len(first) == 2

    faults.hang.write_text("30")
    jobs = [client.submit(BODY)]
    eventually(lambda: faults.num_generated() == 60 + 30)
    jobs += [client.submit(BODY) for _ in range(3)]
    getattr(first[rank], fault)()
    faults.hang.unlink()
    ended = [client.ended(job) for job in jobs]
    assert [text_of(job) for job in ended] == [expected] * 4
    assert ended[0]["attempts"] == 2
    # The first job went on from its checkpoint. At most one step was generated and then lost.
    assert faults.num_generated() <= 5 * 60 + 2
    assert not any(process.is_running() for process in first)

    second = server.engines()
    assert len(second) == 2
    server.kill()
    eventually(lambda: all(map(has_ended, second)))


@pytest.mark.long
def test_an_encoder_runs_on_one_rank(headrace, tmp_path):
    save_encoder(folder := tmp_path / "encoder")
    options = ("--model", folder, "--tensor-parallel", 2)
    server = headrace("serve", "--port", 0, "--data-dir", tmp_path, *options)
    response = server.client().post("/v1/embeddings", json={"input": "The Nile"})
    assert response.status_code == 200
    ranks = server.engines()
    assert server.stop() == 0
    assert all(map(has_ended, ranks))
