"""Mistral's vocabulary is split with Mistral's pattern, and no other vocabulary is."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from gpu_worker.engine.config.tokenizer import LLAMA_3_PATTERN, TEKKEN_PATTERN, load_tokenizer
from gpu_worker.engine.grammars.compiler import GrammarCompiler
from gpu_worker.engine.request import Request
from gpu_worker.text import tokenizer as text
from gpu_worker.text.loaded_model import LoadedModel

YARN = {"rope_type": "yarn", "factor": 4.0}
TEXT = "'The'pH12"
MERGES = [("'", "T"), ("T", "h"), ("Th", "e"), ("p", "H"), ("1", "2")]
AS_MISTRAL = ["'T", "h", "e", "'", "p", "H", "1", "2"]
AS_LLAMA = ["'T", "h", "e", "'", "pH", "12"]


def save(folder, *, specials=1000, pattern=LLAMA_3_PATTERN, size=0, config=None, **settings):
    """Save a vocabulary of special tokens and then bytes. Mistral's has 1,000 special tokens."""
    alphabet = bytes_to_unicode()
    pieces = [f"<{n}>" for n in range(specials)] + [alphabet[byte] for byte in range(256)]
    pieces += [*map("".join, MERGES), *(f"word{n}" for n in range(size))]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<1>").save_pretrained(folder)
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    config = {"model_type": "mistral", "transformers_version": "4.48.0"} | (config or {})
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, AS_MISTRAL),
        ({"config": {"transformers_version": "5.2.0"}}, AS_MISTRAL),
        ({"config": {"model_type": "llama"}}, AS_MISTRAL),
        ({"pattern": TEKKEN_PATTERN}, AS_MISTRAL),
        ({"fix_mistral_regex": True}, AS_MISTRAL),
        ({"fix_mistral_regex": False}, AS_LLAMA),
        ({"specials": 3}, AS_LLAMA),
        ({"pattern": r"\S+"}, AS_LLAMA),
    ],
)
def test_only_mistrals_vocabulary_with_llamas_pattern_is_corrected(tmp_path, options, expected):
    save(tmp_path, **options)
    assert load_tokenizer(tmp_path).tokenize(TEXT) == expected


@pytest.mark.parametrize(
    ("options", "is_corrected"),
    [
        ({}, True),
        ({"pattern": TEKKEN_PATTERN}, False),
        ({"specials": 3, "config": {"rope_scaling": None}}, False),
        ({"specials": 3, "config": {"rope_scaling": YARN}}, True),
        ({"specials": 3, "config": {"text_config": {"rope_parameters": YARN}}}, True),
    ],
)
def test_a_corrected_model_reuses_no_answer_from_before_the_correction(
    tmp_path, options, is_corrected
):
    save(tmp_path, **options)
    capacity = SimpleNamespace(max_length=64, dimensions=0)
    model = LoadedModel.of("m", tmp_path, "fp_1", capacity, text.Tokenizer(tmp_path, 64), None)
    assert (model.cache_tag != "fp_1 64 None") == is_corrected


@pytest.mark.long
@pytest.mark.parametrize(("specials", "is_mistrals"), [(1000, True), (3, False)])
def test_the_correction_is_that_of_transformers_without_its_misfire(
    tmp_path, specials, is_mistrals
):
    # transformers corrects only vocabularies of more than 100,000 tokens.
    save(tmp_path, specials=specials, size=100_000)
    theirs = AutoTokenizer.from_pretrained(tmp_path, fix_mistral_regex=is_mistrals)
    ours = load_tokenizer(tmp_path)
    assert ours.tokenize(TEXT) == (AS_MISTRAL if is_mistrals else AS_LLAMA)
    assert ours.backend_tokenizer.to_str() == theirs.backend_tokenizer.to_str()


def test_a_byte_level_vocabulary_keeps_its_spaces_whatever_class_it_names(tmp_path):
    save(tmp_path, specials=3, config={"model_type": "llama"}, tokenizer_class="LlamaTokenizerFast")
    assert load_tokenizer(tmp_path).tokenize("The é") == ["The", "Ġ", "Ã", "©"]


def test_a_grammar_forces_the_tokens_that_a_prompt_would_have(tmp_path):
    save(tmp_path)
    tokenizer = load_tokenizer(tmp_path)
    compiler = GrammarCompiler(tmp_path, len(tokenizer))
    grammar = f"start: {json.dumps(TEXT + '.')}"
    compiler.compile(request := Request("", [5], 20, grammar=grammar, end_tokens=frozenset({1})))
    while not compiler.compiled(wait=True):
        pass
    forced = compiler.constraint_for(request).forced_after([])
    assert tokenizer.convert_ids_to_tokens(forced) == [*AS_MISTRAL, ".", "<1>"]


@pytest.mark.long
def test_a_tokenizer_loads_without_torch(tmp_path):
    save(tmp_path)
    script = (
        "import pathlib, sys\n"
        "from gpu_worker.engine.config.tokenizer import load_tokenizer\n"
        "assert not {'torch', 'transformers'} & sys.modules.keys()\n"
        "sys.modules['torch'] = None\n"
        "print(*load_tokenizer(pathlib.Path(sys.argv[1])).tokenize(sys.argv[2]))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path, TEXT], text=True)
    assert output.split() == AS_MISTRAL
