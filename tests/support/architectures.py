"""Tiny random checkpoints of any architecture in transformers, made by shrinking its config."""

import dataclasses

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

VOCABULARY, LAYERS, WINDOW = 259, 4, 6


def _each(names, value):
    return dict.fromkeys(names.split(), value)


# A config gets each of these settings that it has.
SIZES = {
    **_each("vocab_size vocab_size_per_layer_input unpadded_vocab_size", VOCABULARY),
    **_each("hidden_size n_embd d_model emb_dim embedding_size embed_dim out_hidden_size", 64),
    **_each("input_embedding_size output_embedding_size word_embed_proj_dim lru_width", 64),
    **_each("intermediate_size ffn_dim n_inner dff d_inner decoder_ffn_dim encoder_ffn_dim", 96),
    **_each("ffn_hidden_size intermediate_size_mlp dense_intermediate_size", 96),
    **_each("moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size", 32),
    **_each("expert_ffn_hidden_size moe_shared_expert_intermediate_size", 32),
    **_each("num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers", LAYERS),
    **_each("num_attention_heads n_head n_heads num_heads attention_heads", 4),
    **_each("decoder_attention_heads encoder_attention_heads", 4),
    **_each("num_key_value_heads", 2),
    **_each("head_dim d_head kv_channels v_head_dim qk_nope_head_dim", 16),
    **_each("rotary_dim qk_rope_head_dim", 8),
    **_each("kv_lora_rank q_lora_rank hidden_size_per_layer_input laurel_rank", 16),
    **_each("num_experts num_local_experts n_routed_experts moe_num_experts", 4),
    **_each("num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts", 2),
    **_each("n_group topk_group first_k_dense_replace mamba_n_groups n_groups", 1),
    **_each("sliding_window window_size attention_window_size", WINDOW),
    **_each("max_position_embeddings n_positions max_seq_len max_target_positions", 1024),
    **_each("linear_key_head_dim linear_value_head_dim linear_head_dim", 16),
    **_each("mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size", 8),
    **_each("mamba_n_heads mamba_num_heads", 8),
    **_each("mamba_d_head mamba_head_dim", 16),
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_num_heads": 4,
    "is_decoder": True,
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "decoder_start_token_id": 0,
}
HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
CONVOLVING = {"layer_types": ["conv", "full_attention"] * 2}
PERIODIC = {"attn_layer_period": 2, "attn_layer_offset": 1}
ASSISTANT = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "hidden_size": 64}
ASSISTANT |= {"vocab_size": VOCABULARY, "intermediate_size": 96, "num_hidden_layers": LAYERS}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
# These settings are for the architectures whose sizes depend on each other in ways of their own.
OWN_SETTINGS = {
    "bailing_hybrid": {"layer_group_size": 2},
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": 99},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": ROPE | {"mrope_section": [2, 2, 4]}},
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {
        "vision_config": {
            "pyramid_num_routed": [0] * LAYERS,
            "adapter_in_dim": 64,
            "adapter_out_dim": 64,
        },
        "audio_config": {"adapter_input_size": 64, "adapter_out_dim": 64},
    },
    "dots3_note_text": {"layer_types": ["indexed_attention"] * LAYERS, "index_n_heads": 2},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
    },
    "gemma4_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
    },
    "gemma4_assistant": {
        "text_config": ASSISTANT | {"model_type": "gemma4_text"},
        "num_centroids": 7,
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": HYBRID,
    "jamba": PERIODIC,
    "kimi_linear": HYBRID,
    "kolibri1_1": {
        "index_num_heads": 1,
        "layer_types": ["sliding_attention", "indexed_attention"] * 2,
    },
    "lfm2": CONVOLVING,
    "lfm2_moe": CONVOLVING,
    "longcat_flash": {"head_dim": 8, "zero_expert_num": 2, "num_layers": 2},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": _each("indexer_n_heads indexer_kv_heads", 1)
    | _each("indexer_head_dim indexer_budget", 64)
    | {"indexer_compress_ratio": 4},
    "reformer": {"axial_pos_embds_dim": (32, 32), "axial_pos_shape": (32, 32)},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}
# transformers cannot build these from a config alone, so the sweep has only their configs. Gemma 3n
# needs timm, and MusicGen's class takes a part of its config.
UNBUILDABLE = ("gemma3n", "musicgen", "musicgen_melody")


def tiny_config(model_type, **overrides):
    config_class = CONFIG_MAPPING[model_type]
    return _shrunk(config_class, OWN_SETTINGS.get(model_type, {}) | overrides)


def _shrunk(config_class, overrides):
    fields = {field.name for field in dataclasses.fields(config_class)}
    settings = {name: value for name, value in SIZES.items() if name in fields}
    if "kv_lora_rank" in fields:
        settings |= {"num_key_value_heads": 4}
        settings.pop("head_dim", None)
    # An assistant's default config is not valid.
    is_assistant = config_class.model_type == "gemma4_assistant"
    default = config_class() if config_class.sub_configs and not is_assistant else None
    for name in config_class.sub_configs:
        given = overrides.get(name, {})
        if isinstance(given, dict) and (own := getattr(default, name, None)) is not None:
            inherited = OWN_SETTINGS.get(own.model_type, {}) if name == "text_config" else {}
            overrides = overrides | {name: _shrunk(type(own), inherited | given)}
    return config_class(**settings | overrides)


def save_tiny(folder, model_type, auto_class=AutoModelForCausalLM, **overrides):
    """Save a model whose every weight counts, and return it with transformers' plain attention."""
    config = tiny_config(model_type, **overrides)
    with torch.device("meta"):
        assert auto_class.from_config(config).num_parameters() < 60_000_000
    torch.manual_seed(0)
    model = auto_class.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    for weight in model.parameters():
        # With transformers' own small weights, the context would hardly affect the logits.
        spread = (
            0.2 * min(weight.abs().max().item() or 1, 1)
            if weight.dim() == 1
            else weight.shape[-1] ** -0.5
        )
        weight.data += torch.randn_like(weight) * spread
    model.save_pretrained(folder)
    return model
