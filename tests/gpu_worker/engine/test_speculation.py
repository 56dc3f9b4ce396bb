"""Tests of speculative decoding: it saves steps and changes no token, and when it is used."""

import random
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM

from gpu_worker.engine.backends.cpu.backend import CpuBackend
from gpu_worker.engine.core.block_pool import BlockPool
from gpu_worker.engine.core.sequence import Sequence
from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.executor.model_runner import ModelRunner
from gpu_worker.engine.loading import load_engine
from gpu_worker.engine.options import EngineOptions, StepLimits
from gpu_worker.engine.request import Request, Sampling
from gpu_worker.engine.speculation.draft import DraftModel
from gpu_worker.engine.speculation.lookup import PromptLookup
from gpu_worker.engine.speculation.speculator import Speculator
from tests.support.engines import generate, load_model, new_engine, run_arrivals, some_requests
from tests.support.tiny_model import save_weights


class ScriptedProposer:
    """Proposes the given answers, with the fraction `wrong` of their tokens changed."""

    name, cost = "a script", 0

    def __init__(self, answers, wrong=0.0):
        self.answers, self.wrong, self.asked = answers, wrong, []
        self.random = random.Random(0).random

    def confidence(self, sequence):
        return 4

    def propose(self, wanted):
        self.asked.append({s.request.id: count for s, count in wanted.items()})
        return {
            s: [
                (token + (self.random() < self.wrong)) % 259
                for token in [*self.answers[s.request.id][len(s.generated) :], *[0] * count][:count]
            ]
            for s, count in wanted.items()
        }


@pytest.fixture(scope="module")
def model(tiny_model):
    return load_model(tiny_model, CpuBackend(torch.float32))


def speculative_engine(model, *proposers, **options):
    engine = new_engine(model, **options)
    engine.speculator = Speculator(engine.scheduler, list(proposers))
    return engine


def draft_proposer(model, num_pages=256, max_tokens=4096):
    return DraftModel(
        ModelRunner(model, num_pages, StepLimits(32, 4096)),
        BlockPool(num_pages, 16),
        max_tokens,
        cost=0.01,
    )


def count_steps(engine, request):
    engine.add(request)
    return sum(1 for _ in iter(engine.step, []))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("num_pages", [10, 256], ids=["preempting", "roomy"])
@pytest.mark.parametrize("proposer", ["script", "lookup", "draft", "cramped draft"])
def test_speculation_changes_no_token_across_sampling_stops_cancels_and_preemption(
    model, tiny_model, proposer, num_pages, seed
):
    generator = random.Random(seed)
    requests = some_requests(generator)
    cancel_after = {r.id: generator.randint(1, 15) for r in generator.sample(requests, 8)}
    expected = run_arrivals(new_engine(model), requests, cancel_after)
    similar = load_model(tiny_model, CpuBackend(torch.bfloat16), quantize="int8")
    chosen = {
        "script": ScriptedProposer(
            {i: [t for t, _ in answer] for i, answer in expected.items()}, 0.1
        ),
        "lookup": PromptLookup(),
        "draft": draft_proposer(similar),
        "cramped draft": draft_proposer(similar, num_pages=7, max_tokens=9),
    }[proposer]
    engine = speculative_engine(model, chosen, num_pages=num_pages, max_batch_tokens=48)
    assert run_arrivals(engine, requests, cancel_after) == expected


def test_pages_filled_by_speculative_tokens_serve_later_prompts(model):
    (answer,), _ = generate(new_engine(model), [first := Request("a", [5, 6, 7], 70)])
    engine = speculative_engine(model, ScriptedProposer({"a": answer, "b": []}, wrong=0.1))
    generate(engine, [first])
    tokens, cached = generate(engine, [Request("b", first.prompt + answer[:62], 8)])
    assert (tokens, cached) == ([answer[62:]], [64])


def test_accepted_speculative_tokens_save_steps(model):
    request = Request("a", [5, 6, 7], 200, Sampling(temperature=1, seed=1))
    assert count_steps(new_engine(model), request) == 200
    draft = draft_proposer(model)
    assert count_steps(speculative_engine(model, draft), request) < 16
    draft.propose({})
    assert draft.pool.num_free == draft.pool.num_pages


def test_speculation_backs_off_after_rejections_and_tries_again_later(model):
    (answer,), _ = generate(new_engine(model), [request := Request("a", [5, 6, 7], 400)])
    script = ScriptedProposer({"a": [token + 1 for token in answer[:200]] + answer[200:]})
    generate(speculative_engine(model, script), [request])
    counts = [asked.get("a", 0) for asked in script.asked]
    assert counts[0] > 1
    assert 0 < sum(counts[50:200]) < 120
    assert len(counts) < 230


def test_speculation_is_off_when_the_batch_size_is_large(model):
    requests = [Request(str(number), [number], 20) for number in range(20)]
    script = ScriptedProposer({request.id: [] for request in requests})
    generate(speculative_engine(model, script), requests)
    assert script.asked == [{}] * 20


def test_only_urgent_sequences_speculate_in_an_urgent_step(model):
    script = ScriptedProposer({"low": [], "urgent": []})
    engine = speculative_engine(model, script)
    engine.add(Request("low", [1], 20, priority=3))
    engine.add(Request("urgent", [2], 20))
    engine.step()
    assert list(script.asked[0]) == ["urgent"]


def test_a_draft_model_does_not_prefill_a_long_prompt_for_a_short_answer(model):
    draft, prompt = draft_proposer(model), list(range(250)) * 4
    generate(speculative_engine(model, draft), [Request("a", prompt, 20)])
    assert draft.pool.num_free == draft.pool.num_pages
    assert count_steps(speculative_engine(model, draft), Request("b", prompt[:500], 200)) < 30


@pytest.mark.parametrize(
    ("tokens", "confidence", "proposal"),
    [
        ([1], 0, None),
        ([1, 2, 3, 2], 0, None),
        ([1, 2, 3, 4, 5, 6, 1, 2], 2, [3, 4, 5]),
        # The later of two equally long matches wins.
        ([1, 2, 7, 7, 7, 1, 2, 8, 8, 8, 1, 2], 2, [8, 8, 8]),
        # The longest match wins over a later one.
        ([0, 1, 2, 7, 7, 7, 1, 2, 8, 0, 1, 2], 3, [7, 7, 7]),
        ([9, 1, 2, 1, 2], 2, [1, 2, 1]),
        ([0xD800, 250_000, 3, 0xD800, 250_000], 2, [3, 0xD800, 250_000]),
    ],
)
def test_prompt_lookup_proposes_what_followed_the_best_match(tokens, confidence, proposal):
    lookup, sequence = PromptLookup(), Sequence(Request("a", tokens, 9), 0, 99, tokens)
    assert lookup.confidence(sequence) == confidence
    assert not proposal or lookup.propose({sequence: 3}) == {sequence: proposal}


@pytest.mark.parametrize("proposer", ["lookup", "draft"])
def test_sampling_keeps_the_distribution_that_transformers_computes(tmp_path, proposer):
    """Run a chi-squared test over all 64 answers of three tokens from a vocabulary of four."""
    prompt, trials = [0, 1, 2, 3, 0, 1, 2, 2, 1, 0, 1], 1500
    save_weights(tmp_path / "model", vocab_size=4, initializer_range=0.06)
    save_weights(tmp_path / "draft", vocab_size=4, initializer_range=0.06, num_hidden_layers=1)
    model, draft = (load_model(tmp_path / n, CpuBackend(torch.float32)) for n in ("model", "draft"))
    answers = torch.cartesian_prod(*[torch.arange(4)] * 3)
    inputs = torch.cat([torch.tensor([prompt] * 64), answers], dim=1)
    logits = AutoModelForCausalLM.from_pretrained(tmp_path / "model")(inputs).logits[:, -4:-1]
    expected = trials * logits.softmax(-1).gather(2, answers.unsqueeze(2)).prod(1).squeeze(1)

    engine = speculative_engine(
        model, PromptLookup() if proposer == "lookup" else draft_proposer(draft)
    )
    seen, steps = Counter(), 0
    for seed in range(trials):
        engine.add(Request("a", prompt, 3, Sampling(temperature=1, seed=seed)))
        outputs = list(iter(engine.step, []))
        seen[tuple(output.token for step in outputs for output in step)] += 1
        steps += len(outputs)
    assert trials + 100 < steps < 3 * trials - 100, (
        "speculative tokens must be both accepted and rejected"
    )
    counts = torch.tensor([seen[tuple(answer)] for answer in answers.tolist()])
    # The bound is the critical value for p = 0.001 at 63 degrees of freedom.
    assert ((counts - expected) ** 2 / expected).sum() < 103.4


def test_a_draft_model_is_loaded_beside_the_model(model, tiny_model, tmp_path):
    save_weights(tmp_path, num_hidden_layers=1, hidden_size=48, num_attention_heads=3,
                 num_key_value_heads=1, max_position_embeddings=20)  # fmt: skip
    engine = load_engine(tiny_model, EngineOptions(dtype="float32", device="cpu"), tmp_path)
    assert (
        "speculative decoding by prompt lookup, speculative decoding by a draft model"
        in engine.describe()
    )
    requests = [Request("a", [5, 6, 7], 40)]
    assert generate(engine, requests) == generate(new_engine(model), requests)


@pytest.mark.parametrize(
    ("shape", "message"),
    [({"vocab_size": 300}, "vocabulary of 300"), ({"num_hidden_layers": 1}, "more than half")],
)
def test_a_draft_model_that_cannot_help_is_refused(tiny_model, tmp_path, shape, message):
    save_weights(tmp_path, **shape)
    with pytest.raises(SetupError, match=f"--draft-model: .*{message}"):
        load_engine(tiny_model, EngineOptions(), tmp_path)
