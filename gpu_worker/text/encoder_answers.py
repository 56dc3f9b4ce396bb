"""The answers that an encoder gives: embeddings, a ranking and labels.

Each text is an engine request, so jobs can share a step.
"""

import base64
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_worker.engine.errors import RequestError
from gpu_worker.engine.request import Vector
from gpu_worker.text.answer import Answer
from gpu_worker.text.encoder_settings import EncoderSettings
from gpu_worker.text.loaded_model import LoadedModel
from jobs.model.attempt import Claim
from jobs.model.bodies.embeddings import EmbeddingBody, EncoderBody
from jobs.model.bodies.inputs import Input
from jobs.model.bodies.scoring import ClassifyBody, RerankBody
from jobs.model.job import Json
from jobs.model.usage import Usage

# Embeddings are rounded to this many decimals, which loses little and makes their JSON shorter.
DECIMALS = 9


class EncoderAnswer(Answer):
    def __init__(
        self, claim: Claim, body: EncoderBody, model: LoadedModel, settings: EncoderSettings
    ) -> None:
        super().__init__(claim)
        self._model, self._settings, self._vectors = model, settings, dict[int, bytes]()
        is_given = "truncate" in body.model_fields_set
        self._truncates = body.truncate if is_given else model.default_truncate
        if (prompt := settings.prompts.get(body.prompt_name)) is None:
            names = ", ".join(name for name in settings.prompts if name)
            raise RequestError("invalid_value", f"prompt_name should be one of: {names}.")
        self._prompt = prompt

    def add_output(self, output: Vector) -> int:
        self._vectors[index := self.unfinished.pop(output.request_id)] = output.values
        return len(self.requests[index].prompt)

    def _add_inputs(self, inputs: Iterable[Input]) -> None:
        tokenizer, unpooled = self._model.tokenizer, 0
        if self._prompt and not self._settings.pools_prompt:
            unpooled = tokenizer.count_leading_tokens(self._cased(self._prompt))
        for given in inputs:
            if isinstance(given, str):
                text = self._cased(self._prompt + given)
                tokens = tokenizer.encode_sentence(text, truncate=self._truncates)
                self._add_request(tokens, unpooled_tokens=unpooled)
            else:
                self._add_request(given)

    def _add_request(self, tokens: list[int], **options: Any) -> None:
        limit, index = self._model.max_length, len(self.requests)
        if len(tokens) > limit and not self._truncates:
            raise self._too_long(f"Input {index}")
        self.requests.append(self._new_request(index, tokens[:limit], max_tokens=0, **options))

    def _too_long(self, what: str) -> RequestError:
        return RequestError(
            "context_length_exceeded",
            f"{what} is longer than the {self._model.max_length} tokens that the model takes. "
            "Shorten it, or set truncate to true.",
        )

    def _cased(self, text: str) -> str:
        return text.lower() if self._settings.do_lower_case else text

    def _results(self) -> NDArray[np.float32]:
        joined = b"".join(self._vectors[index] for index in range(len(self.requests)))
        results = np.frombuffer(joined, np.float32).reshape(len(self.requests), -1)
        if not np.isfinite(results).all():
            raise RequestError(
                "worker_error", "The model's result is not a number. Try another --dtype."
            )
        return results

    def _response(self, **fields: Any) -> Json:
        usage = Usage(sum(len(request.prompt) for request in self.requests)).for_embeddings()
        return {"object": "list", **fields, "model": self._model.name, "usage": usage}


class Embedding(EncoderAnswer):
    def __init__(
        self, claim: Claim, body: EmbeddingBody, model: LoadedModel, settings: EncoderSettings
    ) -> None:
        super().__init__(claim, body, model, settings)
        self._body = body
        if (body.dimensions or 0) > model.dimensions:
            message = f"dimensions is {body.dimensions}, and the model has {model.dimensions}."
            raise RequestError("invalid_value", message)
        self._add_inputs(body.inputs)

    def response(self) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": self._format_vector(vector)}
            for index, vector in enumerate(self._results())
        ]
        return self._response(data=data)

    def _format_vector(self, whole: NDArray[np.float32]) -> str | list[float]:
        vector = whole[: self._body.dimensions]
        if self._settings.normalizes and len(vector) < len(whole):
            vector = vector / (np.linalg.norm(vector) or 1)
        if self._body.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        floats: list[float] = vector.astype(float).round(DECIMALS).tolist()
        return floats


class Reranking(EncoderAnswer):
    def __init__(
        self, claim: Claim, body: RerankBody, model: LoadedModel, settings: EncoderSettings
    ) -> None:
        super().__init__(claim, body, model, settings)
        self._body = body
        query, documents = self._cased(self._prompt + body.query), map(self._cased, body.documents)
        for index, pair in enumerate(model.tokenizer.encode_pairs(query, documents)):
            if pair.is_cut and not self._truncates:
                raise self._too_long(f"The query with document {index}")
            self._add_request(pair.tokens, token_types=pair.types)

    def response(self) -> Json:
        # The order goes by the logits, since a sigmoid can round several of them to 1.
        logits = self._results().astype(float)
        margins = logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]
        scores, body = _sigmoid(margins).tolist(), self._body
        results = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": body.documents[index]}} if body.return_documents else {})
            for index in (-margins).argsort(kind="stable")[: body.top_n or None].tolist()
        ]
        return self._response(results=results)


class Classification(EncoderAnswer):
    def __init__(
        self, claim: Claim, body: ClassifyBody, model: LoadedModel, settings: EncoderSettings
    ) -> None:
        super().__init__(claim, body, model, settings)
        self._add_inputs(body.inputs)

    def response(self) -> Json:
        logits, labels = self._results().astype(float), self._settings.labels
        if self._settings.problem_type == "regression":
            probabilities = logits
        elif self._settings.problem_type == "multi_label_classification" or len(labels) == 1:
            probabilities = _sigmoid(logits)
        else:
            probabilities = np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True))
        rows = zip(logits.argmax(1), probabilities.tolist(), strict=True)
        data = [
            {"index": index, "label": labels[best], "probs": own, "num_classes": len(labels)}
            for index, (best, own) in enumerate(rows)
        ]
        return self._response(data=data)


def _sigmoid(x: NDArray[np.float64]) -> NDArray[np.float64]:
    result: NDArray[np.float64] = np.exp(-np.logaddexp(0, -x))
    return result
