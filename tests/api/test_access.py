"""Access control on every route, against bad keys, other tenants and other sites' web pages."""

import re

import pytest
from fastapi.routing import iter_route_contexts

from jobs.tenants.keys import Keys
from tests.support.api_client import Client, chat
from tests.support.batches import CHAT, Batches, numbered

PUBLIC_PATHS = {"/healthz", "/readyz", "/openapi.json", "/docs", "/docs/oauth2-redirect"}
# The dashboard's routes need no key, because they serve no tenant's data.
DASHBOARD_PATHS = {"/", "/dashboard/viewer", "/dashboard/static/{name}"}
HOOK = {"name": "n", "url": "http://127.0.0.1:9/", "event_types": ["job.cancelled"]}
UPLOAD = {"purpose": "batch", "filename": "in.jsonl", "bytes": 0}
ID_NAME_BY_LIST = {
    "/v1/jobs": "job_id",
    "/v1/files": "file_id",
    "/v1/batches": "batch_id",
    "/v1/webhook_endpoints": "endpoint_id",
    "/v1/webhook_deliveries": "delivery_id",
}


@pytest.fixture
def keys(queue):
    return Keys(queue.database)


@pytest.fixture
def client_of(client, keys):
    return lambda tenant, **options: Client(client.base_url.port, keys.create(tenant, **options))


@pytest.fixture
def routes(app):
    """List the protected routes from the router, to include any that /openapi.json omits."""
    found = {(m, r.path_format) for r in iter_route_contexts(app.routes) for m in r.methods}
    assert len(found) > 30
    return sorted(
        (method, path) for method, path in found if path not in PUBLIC_PATHS | DASHBOARD_PATHS
    )


def one_of_everything(client, queue):
    """Create a resource for each id that appears in a route's path, and return the ids by name."""
    batch = Batches(client.openai()).create(numbered(2))
    queue.step_batches()
    queue.answer(2)
    endpoint = client.post("/v1/webhook_endpoints", json=HOOK).json()
    job = client.cancel(client.submit({"input": "Hello"}, endpoint="/v1/responses"))
    (delivery,) = client.get("/v1/webhook_deliveries").json()["data"]
    return {
        "job_id": job["id"],
        "response_id": job["id"].replace("job_", "resp_"),
        "file_id": batch.input_file_id,
        "upload_id": client.post("/v1/uploads", json=UPLOAD).json()["id"],
        "batch_id": batch.id,
        "endpoint_id": endpoint["id"],
        "delivery_id": delivery["id"],
    }


def everything_seen_by(client):
    return {path: client.get(path).json()["data"] for path in ID_NAME_BY_LIST}


def test_every_route_refuses_no_key_a_wrong_key_and_a_revoked_key(client_of, keys, queue, routes):
    owner, revoked_admin = client_of("acme"), client_of("acme", is_admin=True)
    ids, port = one_of_everything(owner, queue) | {"name": "tiny"}, owner.base_url.port
    keys.revoke(revoked_admin.key)
    before = everything_seen_by(owner)
    for stranger in (Client(port), Client(port, owner.key[:-1]), revoked_admin):
        for method, path in routes:
            response = stranger.request(method, path.format(**ids), content="not even JSON")
            assert response.status_code == 401, (method, path)
            assert response.headers["WWW-Authenticate"] == "Bearer"
        assert all(stranger.get(path).is_success for path in PUBLIC_PATHS)
    assert everything_seen_by(owner) == before
    assert "`Authorization: Bearer KEY`" in Client(port).get("/v1/jobs").json()["error"]["message"]


def test_another_tenants_id_is_a_404_on_every_route(client_of, queue, routes):
    owner, other = client_of("acme"), client_of("rival", is_admin=True)
    ids = one_of_everything(owner, queue)
    before = everything_seen_by(owner)
    lines = owner.get("/v1/jobs", params={"batch_id": ids["batch_id"]}).json()
    output_file = before["/v1/files"][0]
    derived = ids | {"job_id": lines["first_id"], "file_id": output_file["id"]}
    for method, path in (route for route in routes if "_id}" in route[1]):
        body = {"event_type": "job.failed"} if path.endswith("/test") else {}
        for names in (ids, derived):
            theirs = path.format(**names)
            nobodys = re.sub("[0-9a-f]{32}", "0" * 32, theirs)
            answers = [other.request(method, url, json=body) for url in (theirs, nobodys)]
            assert [answer.status_code for answer in answers] == [404, 404], (method, path)
            assert answers[0].text == answers[1].text

    for path, name in ID_NAME_BY_LIST.items():
        assert other.get(path, params={"after": ids[name]}).status_code == 404
    assert other.get("/v1/jobs", params={"batch_id": ids["batch_id"]}).status_code == 404
    from_their_file = {"input_file_id": ids["file_id"], "endpoint": CHAT}
    assert other.post("/v1/batches", json=from_their_file).status_code == 404
    assert everything_seen_by(other) == {path: [] for path in ID_NAME_BY_LIST}
    # This job's event must not go to the webhook endpoint of `owner`.
    other.cancel(other.submit(chat()))
    assert everything_seen_by(owner) == before


def test_tenants_have_their_own_idempotency_keys(client_of):
    clients = [client_of(tenant) for tenant in ("acme", "rival", "acme")]
    ids = [client.submit(chat(), headers={"Idempotency-Key": "k"})["id"] for client in clients]
    assert ids[0] == ids[2] != ids[1]


def test_operators_routes_need_an_admin_key(client, client_of):
    assert client.get("/v1/workers").status_code == 200  # No key exists yet, so none is needed.
    user, admin = client_of("acme"), client_of("acme", is_admin=True)
    reading = [("GET", path) for path in ("/v1/workers", "/v1/queues", "/v1/history", "/metrics")]
    for route in (*reading, ("POST", "/v1/queues/pause"), ("POST", "/v1/queues/resume")):
        assert user.request(*route).json()["error"]["code"] == "admin_key_required"
        assert admin.request(*route).status_code == 200


def test_routing_and_retiring_need_an_admin_key_as_do_a_models_source_and_backlog(client_of, queue):
    user, admin = client_of("acme"), client_of("acme", is_admin=True)
    queue.add_worker()
    for caller, expected in ((user, [None, None, "fp_1"]), (admin, ["org/tiny", 0, "fp_1"])):
        model = caller.get("/v1/models?include_closed=true").json()["data"][0]
        assert [model[key] for key in ("source", "backlog", "fingerprint")] == expected
    body = {"name": "chat", "shares": {"tiny": 1}}
    for route in (
        ("POST", "/v1/routes"),
        ("GET", "/v1/routes"),
        ("GET", "/v1/routes/chat"),
        ("DELETE", "/v1/routes/chat"),
        ("DELETE", "/v1/models/tiny"),
    ):
        assert user.request(*route, json=body).json()["error"]["code"] == "admin_key_required"
        assert admin.request(*route, json=body).status_code == 200


def test_revoking_the_last_key_does_not_open_the_service(client, keys):
    keys.revoke(keys.create("acme"))
    assert client.get("/v1/jobs").status_code == 401


def test_another_sites_web_page_cannot_use_a_service_without_keys(client, client_of, routes):
    own = client.base_url.netloc.decode()
    for headers in [
        {},
        {"Origin": f"http://{own}"},
        *({"Host": host} for host in ("localhost:80", "[::1]:80", "api", "LLM.example:80")),
    ]:
        assert client.get("/v1/jobs", headers=headers).status_code == 200, headers
    foreign = [
        {"Origin": "http://page.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Host": "page.example", "Origin": "http://page.example"},
        {"Host": "127.0.0.1.page.example"},
    ]
    for headers in foreign:
        for method, path in routes:
            assert client.request(method, path, headers=headers).status_code == 403, (path, headers)
    # Once keys exist, any origin is allowed, because another site's web page has no key.
    with_key = client_of("acme")
    assert all(with_key.get("/v1/jobs", headers=headers).is_success for headers in foreign)
