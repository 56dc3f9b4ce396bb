"""Turns a claimed job's body into engine requests, and the engine's outputs into a response."""

from gpu_worker.engine.errors import RequestError
from gpu_worker.text.answer import Answer
from gpu_worker.text.encoder_answers import Classification, Embedding, Reranking
from gpu_worker.text.encoder_settings import EncoderSettings
from gpu_worker.text.generation import Generation
from gpu_worker.text.loaded_model import LoadedModel
from gpu_worker.text.tokenization import Tokenization
from jobs.model.attempt import Claim
from jobs.model.bodies import ENGINE_BODIES
from jobs.model.bodies.base import GenerationBody
from jobs.model.bodies.embeddings import EmbeddingBody
from jobs.model.bodies.scoring import ClassifyBody, RerankBody
from jobs.model.bodies.tokenization import DetokenizeBody, TokenizeBody
from jobs.model.catalog import ModelKind

ABILITIES = {
    ModelKind.GENERATOR: "only generates text",
    ModelKind.EMBEDDER: "only makes embeddings",
    ModelKind.RERANKER: "only reranks documents",
    ModelKind.CLASSIFIER: "only classifies texts",
}


def begin_answer(claim: Claim, model: LoadedModel) -> Answer:
    """Return the Answer that tracks this job. Raise RequestError or Refusal for a bad job."""
    body = ENGINE_BODIES[claim.endpoint].read(claim.body, at=("body",))
    match body, model.encoder:
        case TokenizeBody() | DetokenizeBody(), _:
            return Tokenization(claim, body, model)
        case GenerationBody(), None:
            return Generation(claim, body, model)
        case EmbeddingBody(), EncoderSettings(labels=()) as settings:
            return Embedding(claim, body, model, settings)
        case RerankBody(), EncoderSettings(can_rerank=True) as settings:
            return Reranking(claim, body, model, settings)
        case ClassifyBody(), EncoderSettings(labels=[_, *_]) as settings:
            return Classification(claim, body, model, settings)
    message = (
        f"The model {model.name} {ABILITIES[model.kind]}, so it cannot answer {claim.endpoint}."
    )
    raise RequestError("wrong_endpoint", message)
