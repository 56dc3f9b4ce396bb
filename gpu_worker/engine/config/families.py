"""How each family of decoders differs from Llama, beyond what its config says."""

from dataclasses import dataclass, replace
from typing import Literal

# "gelu" means the tanh approximation of GELU.
Activation = Literal["silu", "gelu"]


@dataclass(frozen=True, kw_only=True)
class Family:
    activation: Activation = "silu"
    # The family honours `sliding_window` in its config.
    has_sliding_window: bool = True
    has_qkv_bias: bool = False
    # Each query and key head is normalised before rotary embeddings are applied.
    has_head_norms: bool = False
    # The outputs of attention and of the MLP are normalised before they join the residual.
    has_output_norms: bool = False
    # The weights are stored fused, as qkv_proj and gate_up_proj.
    has_fused_weights: bool = False
    allows_partial_rope: bool = False
    # Embeddings are multiplied by the square root of the hidden size.
    scales_embeddings: bool = False
    # This offset is added to the weight of every norm.
    norm_offset: float = 0
    # This is the decoder's module, if the files also hold, say, a vision model.
    prefix: str = ""


LLAMA = Family(has_sliding_window=False)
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
    "GraniteForCausalLM": LLAMA,
    "LlamaForCausalLM": LLAMA,
    "MinistralForCausalLM": Family(),
    "MistralForCausalLM": Family(),
    "MixtralForCausalLM": Family(),
    "Phi3ForCausalLM": Family(has_fused_weights=True, allows_partial_rope=True),
    "Qwen2ForCausalLM": Family(has_qkv_bias=True),
    "Qwen3ForCausalLM": Family(has_head_norms=True),
    "Qwen3MoeForCausalLM": Family(has_head_norms=True),
    "SmolLM3ForCausalLM": Family(),
}
