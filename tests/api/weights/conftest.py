import pytest


@pytest.fixture
def start(batches, queue):
    def start(lines, **options):
        batch = batches.create(lines, **options)
        queue.step_batches()
        return f"/v1/batches/{batch.id}"

    return start
