"""A real sentence-transformers model with random weights."""

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    Normalize,
    Pooling,
    Transformer,
)
from transformers import AutoConfig, AutoModel

from tests.support.tiny_model import save_tokenizer

MAX_LENGTH, DIMENSIONS = 40, 32


def save_encoder(
    folder,
    model_type="bert",
    pooling="mean",
    *,
    normalizes=True,
    has_dense=False,
    include_prompt=True,
    **options,
):
    torch.manual_seed(0)
    sizes = {"vocab_size": 259, "hidden_size": DIMENSIONS, "intermediate_size": 48}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 64}
    if model_type in ("qwen3", "t5"):
        sizes |= {"num_key_value_heads": 1, "head_dim": 16, "d_ff": 48}
    if model_type == "modernbert":
        sizes |= {
            "local_attention": 8,
            "bos_token_id": 0,
            "eos_token_id": 1,
            "cls_token_id": 0,
            "sep_token_id": 1,
        }
    config = AutoConfig.for_model(model_type, **sizes, initializer_range=0.3, pad_token_id=1)
    encoder = AutoModel.from_config(config)
    for name, weight in encoder.named_parameters():
        if "bias" in name or "LayerNorm" in name:
            weight.data += torch.randn_like(weight) / 4
    encoder.save_pretrained(folder / "bare")
    save_tokenizer(folder / "bare", chat_template=None)
    transformer = Transformer(str(folder / "bare"), max_seq_length=MAX_LENGTH)
    transformer.tokenizer.pad_token = "</s>"
    modules = [transformer, Pooling(DIMENSIONS, pooling, include_prompt=include_prompt)]
    modules += [Dense(DIMENSIONS, 24)] * has_dense + [Normalize()] * normalizes
    model = SentenceTransformer(modules=modules, device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return model
