"""What /readyz says while a model loads."""

import pytest

from jobs.queue.fleet import RELOADING, STILL_LOADING


@pytest.mark.parametrize("reason", [STILL_LOADING, RELOADING])
def test_a_first_load_and_a_reload_have_the_same_code(client, service, reason):
    service.unready_reason = lambda: reason
    response = client.get("/readyz")
    assert (response.status_code, response.json()["error"]["code"]) == (503, "model_loading")
