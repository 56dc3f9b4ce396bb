"""The answer to an embeddings job. Each input is an engine request, so jobs can share a step."""

import base64

import numpy as np

from gpu_worker.engine.config.sentence import SentenceSpec
from gpu_worker.engine.errors import RequestError
from gpu_worker.engine.request import Vector
from gpu_worker.text.answer import Answer
from gpu_worker.text.loaded_model import LoadedModel
from jobs.model.attempt import Claim
from jobs.model.bodies.embeddings import EmbeddingBody
from jobs.model.bodies.inputs import Input
from jobs.model.job import Json
from jobs.model.usage import Usage

# Embeddings are rounded to this many decimals, which loses little and makes their JSON shorter.
DECIMALS = 9


class Embedding(Answer):
    def __init__(
        self, claim: Claim, body: EmbeddingBody, model: LoadedModel, sentence: SentenceSpec
    ) -> None:
        super().__init__(claim)
        self._body, self._model, self._sentence = body, model, sentence
        if (body.dimensions or 0) > model.dimensions:
            message = f"dimensions is {body.dimensions}, and the model has {model.dimensions}."
            raise RequestError("invalid_value", message)
        for index, given in enumerate(body.inputs):
            self.requests.append(self._new_request(index, self._encode(index, given), max_tokens=0))
        self._vectors = [b""] * len(self.requests)

    def add_output(self, output: Vector) -> int:
        self._vectors[index := self.unfinished.pop(output.request_id)] = output.values
        return len(self.requests[index].prompt)

    def response(self) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": self._format_vector(vector)}
            for index, vector in enumerate(self._vectors)
        ]
        usage = Usage(sum(len(request.prompt) for request in self.requests)).for_embeddings()
        return {"object": "list", "data": data, "model": self._model.name, "usage": usage}

    def _encode(self, index: int, given: Input) -> list[int]:
        limit, truncate, tokens = self._model.max_length, self._body.truncate, given
        if isinstance(tokens, str):
            text = self._sentence.prompt + tokens
            text = text.lower() if self._sentence.do_lower_case else text
            tokens = self._model.tokenizer.encode_sentence(text, truncate=truncate)
        if len(tokens) > limit and not truncate:
            raise RequestError(
                "context_length_exceeded",
                f"Input {index} is longer than the {limit} tokens that the model takes. "
                "Shorten it, or set truncate to true.",
            )
        return tokens[:limit]

    def _format_vector(self, values: bytes) -> str | list[float]:
        vector = np.nan_to_num(np.frombuffer(values, np.float32)[: self._body.dimensions])
        if self._sentence.normalizes and len(vector) < self._model.dimensions:
            vector /= np.linalg.norm(vector) or 1
        if self._body.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        floats: list[float] = vector.astype(float).round(DECIMALS).tolist()
        return floats
