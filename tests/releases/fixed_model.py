"""A tiny Llama for the upgrade tests, whose files are identical on every machine.

A job's checkpoint holds a fingerprint of these files, and resumes only on a model that matches.
Changing their bytes therefore invalidates the checkpoints in every recorded release.
"""

import hashlib
import json
import string
import struct

HIDDEN_SIZE, KV_SIZE, NUM_LAYERS = 64, 32, 4
SPECIAL_TOKENS = ["<s>", "</s>"]
# A byte-level tokenizer has one character for each byte. Printable bytes keep their own character,
# and the other bytes get the code points from 256 on.
BYTE_CHARACTERS = map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])
VOCABULARY = [*SPECIAL_TOKENS, *BYTE_CHARACTERS]

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": len(VOCABULARY),
    "hidden_size": HIDDEN_SIZE,
    "intermediate_size": HIDDEN_SIZE,
    "num_hidden_layers": NUM_LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [
        {"id": number, "content": token, "special": True}
        | dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        for number, token in enumerate(SPECIAL_TOKENS)
    ],
    "pre_tokenizer": BYTE_LEVEL,
    "decoder": BYTE_LEVEL,
    "model": {
        "type": "BPE",
        "vocab": {token: number for number, token in enumerate(VOCABULARY)},
        "merges": [],
    },
}
TOKENIZER_CONFIG = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "bos_token": "<s>",
    "eos_token": "</s>",
    "chat_template": "<s>{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}",
}


def save_fixed_model(folder):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    (folder / "tokenizer_config.json").write_text(json.dumps(TOKENIZER_CONFIG))
    (folder / "model.safetensors").write_bytes(_as_safetensors(_weights()))


def _weights():
    """Yield each tensor's name, shape and values."""
    ones = [HIDDEN_SIZE], [1.0] * HIDDEN_SIZE
    yield _matrix("model.embed_tokens.weight", len(VOCABULARY))
    for layer in (f"model.layers.{number}" for number in range(NUM_LAYERS)):
        yield f"{layer}.input_layernorm.weight", *ones
        yield f"{layer}.post_attention_layernorm.weight", *ones
        for name, rows in {"q": HIDDEN_SIZE, "k": KV_SIZE, "v": KV_SIZE, "o": HIDDEN_SIZE}.items():
            yield _matrix(f"{layer}.self_attn.{name}_proj.weight", rows)
        for name in ("gate", "up", "down"):
            yield _matrix(f"{layer}.mlp.{name}_proj.weight", HIDDEN_SIZE)
    yield "model.norm.weight", *ones

    # Only lowercase letters get a logit other than 0, so that answers are readable text.
    name, shape, values = _matrix("lm_head.weight", len(VOCABULARY))
    is_letter = [token in string.ascii_lowercase for token in VOCABULARY]
    yield name, shape, [v if is_letter[i // HIDDEN_SIZE] else 0.0 for i, v in enumerate(values)]


def _matrix(name, rows):
    """Derive a matrix from its name by hashing, since random generators vary between versions."""
    noise = hashlib.shake_128(name.encode()).digest(rows * HIDDEN_SIZE)
    return name, [rows, HIDDEN_SIZE], [(byte - 128) / 512 for byte in noise]


def _as_safetensors(tensors):
    entries, data = {}, b""
    for name, shape, values in tensors:
        start, data = len(data), data + struct.pack(f"<{len(values)}f", *values)
        entries[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(data)]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    return struct.pack("<Q", len(header)) + header + data
