"""How each family of decoders differs from Llama, beyond what its config says."""

from dataclasses import dataclass, replace
from typing import Literal

Activation = Literal["silu", "gelu"]  # GELU in its tanh form


@dataclass(frozen=True, kw_only=True)
class Family:
    activation: Activation = "silu"
    may_slide: bool = True  # it heeds `sliding_window`
    has_qkv_bias: bool = False
    has_head_norms: bool = False  # of each query and key, before they are rotated
    has_output_norms: bool = False  # of what attention and the MLP add to the residual
    has_fused_weights: bool = False  # qkv_proj and gate_up_proj
    may_rotate_partly: bool = False
    scales_embeddings: bool = False  # by the square root of their width
    norm_offset: float = 0  # added to every norm's weight
    prefix: str = ""  # of its weights' names, where a checkpoint holds other models too


LLAMA = Family(may_slide=False)
GEMMA_3 = Family(
    activation="gelu",
    has_head_norms=True,
    has_output_norms=True,
    scales_embeddings=True,
    norm_offset=1,
)

FAMILIES = {
    "Gemma3ForCausalLM": GEMMA_3,
    "Gemma3ForConditionalGeneration": replace(GEMMA_3, prefix="language_model."),
    "LlamaForCausalLM": LLAMA,
    "MistralForCausalLM": Family(),
    "Phi3ForCausalLM": Family(has_fused_weights=True, may_rotate_partly=True),
    "Qwen2ForCausalLM": Family(has_qkv_bias=True),
    "Qwen3ForCausalLM": Family(has_head_norms=True),
    "Qwen3MoeForCausalLM": Family(has_head_norms=True),
    "SmolLM3ForCausalLM": Family(),
}
