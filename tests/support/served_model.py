"""A real engine behind the worker's text layer, with no queue and no other process."""

from functools import partial

from gpu_worker.engine.loading import check_model, load_any_engine
from gpu_worker.engine.options import EngineOptions
from gpu_worker.runtime.model_source import ModelSource
from gpu_worker.text import begin_answer
from gpu_worker.text.image_urls import ImageLoader
from gpu_worker.text.images import ImageSupport
from gpu_worker.text.loaded_model import LoadedModel
from gpu_worker.text.tokenizer import Tokenizer
from jobs.model.attempt import Attempt, Claim
from jobs.model.job import Tier
from tests.support.answers import run_on

CHAT = "/v1/chat/completions"


class ServedModel:
    def __init__(self, source, *, default_truncate=False, loader=None, **options):
        options = EngineOptions(**{"device": "cpu", "dtype": "float32", "kv_cache_mb": 8} | options)
        self.folder = ModelSource.parse(str(source)).fetch(partial(check_model, options=options))
        self.engine = load_any_engine(self.folder, options)
        self.engine.warm_up()
        capacity, images = self.engine.capacity, None
        if capacity.image_tokens:
            text_for = self.engine.images.tower.text_for
            images = ImageSupport(capacity.image_tokens, text_for, loader or ImageLoader())
        tokenizer = Tokenizer(self.folder, capacity.max_context)
        self.loaded = LoadedModel.of(
            "served", self.folder, "fp_1", capacity, tokenizer, None, None, default_truncate, images
        )
        self._jobs = 0

    def begin(self, body, endpoint=CHAT, checkpoint=None, tenant="tenant"):
        self._jobs += 1
        attempt = Attempt(f"job_{self._jobs}", 1)
        claim = Claim(attempt, tenant, endpoint, Tier.NORMAL, body, 0, checkpoint)
        return begin_answer(claim, self.loaded)

    def respond(self, body, endpoint=CHAT, **options):
        run_on(self.engine, answer := self.begin(body, endpoint, **options))
        return answer.response()
