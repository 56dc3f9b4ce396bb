"""One claimed job in the engine: from body to requests, from outputs to response."""

from gpu_worker.answers.answer import Answer
from gpu_worker.answers.embedding import Embedding
from gpu_worker.answers.generation import Generation
from gpu_worker.engine.errors import RequestError
from gpu_worker.loaded_model import LoadedModel
from jobs.bodies import BODIES
from jobs.bodies.base import GenerationBody
from jobs.bodies.embeddings import EmbeddingBody
from jobs.claims import Claim


def begin_answer(claim: Claim, model: LoadedModel) -> Answer:
    """Raises RequestError or Refusal if the job cannot run."""
    body = BODIES[claim.endpoint].read(claim.body, at=("body",))
    if isinstance(body, EmbeddingBody) and model.sentence:
        return Embedding(claim, body, model, model.sentence)
    if isinstance(body, GenerationBody) and not model.sentence:
        return Generation(claim, body, model)
    kind = "only makes embeddings" if model.sentence else "generates text, and makes no embeddings"
    message = f"The model {model.name} {kind}, so it cannot answer {claim.endpoint}."
    raise RequestError("wrong_endpoint", message)
