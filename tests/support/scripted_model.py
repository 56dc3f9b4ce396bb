"""A stand-in for the engine and its model, which writes given texts under a request's rules."""

import json

from llguidance import LLMatcher

from gpu_worker.engine.request import Output
from jobs.model.attempt import Checkpoint
from tests.support.answers import begin


def follow(tokenizer, answer, script, steps=10_000):
    """Run the answer's one choice for at most this many tokens, and return its deltas.

    The script is a text, or a list of texts. The model continues the first that starts with what
    has been written, so a later text says what it writes after the worker has stepped in.
    """
    texts = [script] if isinstance(script, str) else script
    requests, deltas = list(answer.requests), []
    while answer.unfinished and steps:
        request, answer.restarts = (answer.restarts or requests)[-1], []
        generated, matcher = list(request.generated), _matcher_for(tokenizer, request)
        for token in _continuation(tokenizer, generated, texts):
            generated.append(token)
            assert not matcher or matcher.consume_token(token), "The grammar forbids it"
            is_full = len(generated) == request.max_tokens
            reason = "stop" if token in request.end_tokens else "length" if is_full else None
            scores = () if request.top_logprobs is None else ((0.0, []),)
            answer.add_output(Output(request.id, token, reason, 0, scores))
            deltas += answer.take_deltas()
            if not (steps := steps - 1) or request.id not in answer.unfinished:
                break
        else:
            raise AssertionError(f"The answer goes on after {tokenizer.decode_all(generated)!r}")
    return deltas


def _continuation(tokenizer, generated, texts):
    for tokens in map(tokenizer.encode_chat, texts):
        if tokens[: len(generated)] == generated:
            return tokens[len(generated) :]
    raise AssertionError(f"The script does not continue {tokenizer.decode_all(generated)!r}")


def _matcher_for(tokenizer, request):
    if not request.grammar or request.answer_start is None:
        return None
    matcher = LLMatcher(tokenizer._byte_vocabulary, request.grammar, log_level=0)
    assert matcher.consume_tokens(request.generated[request.answer_start :])
    return matcher


def parts_of(answer):
    """Return the reasoning, the content, the calls and the finish reason of a chat completion."""
    (choice,) = answer.response()["choices"]
    message = choice["message"]
    functions = [call["function"] for call in message.get("tool_calls", [])]
    calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
    return message["reasoning_content"], message["content"], calls, choice["finish_reason"]


def counts_of(answer):
    usage = answer.response()["usage"]
    return usage["completion_tokens_details"]["reasoning_tokens"], usage["completion_tokens"]


def answered(tokenizer, body, script, **model):
    """Return the answer that the script gives, and check that its stream says the same."""
    follow(tokenizer, whole := begin(tokenizer, body, **model), script)
    deltas = follow(tokenizer, begin(tokenizer, body | {"stream": True}, **model), script)
    _require_same_stream(deltas, whole)
    return whole


def require_resumes_anywhere(tokenizer, body, script):
    """Check that an interruption after any token or delta changes nothing in the answer."""
    follow(tokenizer, whole := begin(tokenizer, body), script)
    expected = parts_of(whole), counts_of(whole)
    for steps in range(1, whole.num_new_tokens + 1):
        follow(tokenizer, first := begin(tokenizer, body), script, steps)
        saved = Checkpoint.read(json.loads(json.dumps(first.take_checkpoint())))
        follow(tokenizer, second := begin(tokenizer, body, checkpoint=saved), script)
        assert (parts_of(second), counts_of(second)) == expected
    body = body | {"stream": True}
    deltas = follow(tokenizer, begin(tokenizer, body), script)
    for stored in range(1, len(deltas) + 1):
        second = begin(tokenizer, body, streamed=deltas[:stored])
        _require_same_stream(deltas[:stored] + follow(tokenizer, second, script), whole)
        assert (parts_of(second), counts_of(second)) == expected


def _require_same_stream(deltas, whole):
    pieces = [delta.content["delta"] for delta in deltas]
    message = whole.response()["choices"][0]["message"]
    for field in ("reasoning_content", "content"):
        assert "".join(piece.get(field, "") for piece in pieces) == (message[field] or "")
    calls = [call["function"] for piece in pieces for call in piece.get("tool_calls", [])]
    assert calls == [call["function"] for call in message.get("tool_calls", [])]
