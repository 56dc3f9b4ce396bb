"""Whatever is done to a pinned batch, the lines for each name run on one set of weights."""

import random
from collections import defaultdict

import pytest

from jobs.dispatch import moving
from jobs.model.job import Tier
from tests.support.batches import line
from tests.support.queue import MODEL, SPARE

pytestmark = pytest.mark.stacks("embedded")

MODELS = [MODEL, SPARE, "third"]
ROUTE = "chat"


class Operator:
    """Acts on a batch and its models at random. The API refuses many of these requests."""

    def __init__(self, client, queue, rng):
        self.client, self.queue, self.rng = client, queue, rng
        self.batch, self.workers = None, {}
        self.weights_by_name = defaultdict(set)

    def start_worker(self, model):
        self.stop_worker(model)
        tag = f"{model}{self.rng.randrange(2)}"
        self.workers[model] = self.queue.add_worker(model=model, cache_tag=tag), tag

    def stop_worker(self, model):
        if model in self.workers:
            self.queue.fleet.leave(self.workers.pop(model)[0].worker_id)

    def answer(self, _):
        for model, (worker, tag) in self.workers.items():
            for claim in self.queue.drain(worker, Tier.LOW, model, limit=1):
                self.weights_by_name[claim.body["messages"][0]["content"]].add(tag)

    def repair(self, _):
        self.queue.dispatcher.repair()

    def move(self, model):
        self.client.post(self.batch, json={"model": model})

    def retire(self, model):
        fate = self.rng.choice([{"move_to": self.rng.choice(MODELS)}, {"cancel": True}])
        self.client.delete(f"/v1/models/{model}", params=fate)

    def route(self, model):
        name = self.rng.choice([ROUTE, *MODELS])
        self.client.post("/v1/routes", json={"name": name, "shares": {model: 1}})

    def retry(self, model):
        self.client.post(f"{self.batch}/cancel")
        self.queue.step_batches()
        changes = self.rng.choice([{}, {}, {"model": model}])
        if (response := self.client.post(f"{self.batch}/retry", json=changes)).is_success:
            self.batch = f"/v1/batches/{response.json()['id']}"
            self.queue.step_batches()

    def act(self):
        usual = [self.answer, self.repair] * 3
        changes = [self.start_worker, self.stop_worker, self.move, self.retire, self.route]
        self.rng.choice([*usual, *changes, self.retry])(self.rng.choice(MODELS))


@pytest.mark.parametrize("seed", range(30))
def test_pinned_lines_never_run_on_two_sets_of_weights(client, queue, start, monkeypatch, seed):
    monkeypatch.setattr(moving, "JOBS_AT_ONCE", 3)
    monkeypatch.setattr(moving, "SLICE_SECONDS", -1)  # Each repair then moves one group.
    operator = Operator(client, queue, rng := random.Random(seed))
    operator.start_worker(MODEL)  # As the only model with a worker, this is the default.
    for model in MODELS:
        queue.fleet.announce(model)
    client.post("/v1/routes", json={"name": ROUTE, "shares": {SPARE: 1}}).raise_for_status()
    names = rng.sample([None, MODEL, SPARE, ROUTE], rng.randint(1, 2))
    lines = [line(f"{name}{n}", str(name), model=name) for name in names for n in range(20)]
    operator.batch = start(lines, pin_weights=True)
    for model in MODELS[1:]:
        operator.start_worker(model)
    for _ in range(30):
        operator.act()
    assert {name: tags for name, tags in operator.weights_by_name.items() if len(tags) > 1} == {}
