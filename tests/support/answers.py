"""Helpers that feed tokens to a job's `Answer`, with no worker."""

from gpu_worker.engine.request import Output
from gpu_worker.text import begin_answer
from gpu_worker.text.loaded_model import LoadedModel
from jobs.model.attempt import Attempt, Claim
from jobs.model.job import Tier

ENDPOINTS = {"prompt": "/v1/completions", "input": "/v1/responses"}


def begin(
    tokenizer, body, default_max_tokens=None, checkpoint=None, *, streamed=(), created_at=0, **model
):
    endpoint = next((ENDPOINTS[name] for name in ENDPOINTS if name in body), "/v1/chat/completions")
    given = Attempt("job_1", 1), "tenant", endpoint, Tier.NORMAL, body, 0, checkpoint
    claim = Claim(*given, created_at=created_at)
    model = {"max_length": 5000 if "tools" in body else 500} | model
    loaded = LoadedModel("tiny", "fp_1", tokenizer, default_max_tokens=default_max_tokens, **model)
    return begin_answer(claim.after_streaming([delta.checkpoint for delta in streamed]), loaded)


def play(answer, tokens, end_token=None):
    """Feed the tokens to the answer's one choice until it ends. Return the deltas."""
    outputs, deltas = [(token, None) for token in tokens], []
    if end_token:
        outputs.append((end_token, "stop"))
    else:
        outputs[-1] = tokens[-1], "length"
    for token, reason in outputs:
        for request_id in list(answer.unfinished):
            answer.add_output(Output(request_id, token, reason, 0))
            deltas += answer.take_deltas()
    return deltas


def run_on(engine, answer, steps=10_000):
    """Run the answer on a real engine, for at most this many steps. Return the deltas."""
    requests, deltas = answer.requests, []
    for _ in range(steps):
        for request in requests:
            engine.add(request)
        if not answer.unfinished:
            break
        outputs = engine.step()
        for error in engine.take_failures().values():
            raise error
        for output in outputs:
            if output.request_id in answer.unfinished:
                answer.add_output(output)
                if output.request_id not in answer.unfinished:
                    engine.abort(output.request_id)
        deltas += answer.take_deltas()
        requests, answer.restarts = answer.restarts, []
    for request_id in answer.unfinished:
        engine.abort(request_id)
    return deltas


def prompt_of(tokenizer, body, **options):
    return tokenizer.decode_all(begin(tokenizer, body, **options).requests[0].prompt)
