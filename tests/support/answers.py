"""Helpers that feed chosen tokens to a job's `Answer`, in place of the engine."""

from gpu_worker.engine.request import Output
from gpu_worker.text import begin_answer
from gpu_worker.text.loaded_model import LoadedModel
from jobs.model.attempt import Attempt, Claim
from jobs.model.job import Tier


def begin(tokenizer, body, default_max_tokens=None, checkpoint=None, *, streamed=(), **model):
    endpoint = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
    claim = Claim(Attempt("job_1", 1), "tenant", endpoint, Tier.NORMAL, body, 0, checkpoint)
    loaded = LoadedModel(
        "tiny", "fp_1", tokenizer, 5000 if "tools" in body else 500, default_max_tokens, **model
    )
    return begin_answer(claim.after_streaming([delta.checkpoint for delta in streamed]), loaded)


def play(answer, tokens, end_token=None):
    """Feed the tokens to the answer's first request until the request ends. Return the deltas."""
    outputs, deltas = [(token, None) for token in tokens], []
    outputs[-1:] = [*outputs[-1:], (end_token, "stop")] if end_token else [(tokens[-1], "length")]
    for token, reason in outputs:
        if (request_id := answer.requests[0].id) in answer.unfinished:
            answer.add_output(Output(request_id, token, reason, 0))
            deltas += answer.take_deltas()
    return deltas
