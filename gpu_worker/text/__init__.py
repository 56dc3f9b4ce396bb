"""Turns a claimed job's body into engine requests, and the engine's outputs into a response."""

from gpu_worker.engine.errors import RequestError
from gpu_worker.text.answer import Answer
from gpu_worker.text.embedding import Embedding
from gpu_worker.text.generation import Generation
from gpu_worker.text.loaded_model import LoadedModel
from gpu_worker.text.tokenization import Tokenization
from jobs.model.attempt import Claim
from jobs.model.bodies import ENGINE_BODIES
from jobs.model.bodies.base import GenerationBody
from jobs.model.bodies.embeddings import EmbeddingBody
from jobs.model.bodies.tokenization import DetokenizeBody, TokenizeBody


def begin_answer(claim: Claim, model: LoadedModel) -> Answer:
    """Return the Answer that tracks this job. Raise RequestError or Refusal for a bad job."""
    body = ENGINE_BODIES[claim.endpoint].read(claim.body, at=("body",))
    if isinstance(body, EmbeddingBody) and model.sentence:
        return Embedding(claim, body, model, model.sentence)
    if isinstance(body, GenerationBody) and not model.sentence:
        return Generation(claim, body, model)
    if isinstance(body, TokenizeBody | DetokenizeBody):
        return Tokenization(claim, body, model)
    kind = "only makes embeddings" if model.sentence else "generates text, and makes no embeddings"
    message = f"The model {model.name} {kind}, so it cannot answer {claim.endpoint}."
    raise RequestError("wrong_endpoint", message)
