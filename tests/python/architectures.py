"""A tiny random model of each architecture that docs/models.md lists, from Transformers' own classes.

The sizes suit vLLM's kernels too, since scripts/stock_vllm.py runs these.
"""

import torch
import transformers
from safetensors.torch import load_file, save_file

VOCABULARY = 512

TEXT = dict(
    vocab_size=VOCABULARY, hidden_size=256, intermediate_size=256, num_hidden_layers=2, num_attention_heads=4,
    num_key_value_heads=2, head_dim=64, pad_token_id=0, bos_token_id=1, eos_token_id=2,
)  # fmt: skip
ROUTED = dict(num_experts_per_tok=2, moe_intermediate_size=128)
QWEN_MOE = TEXT | ROUTED | dict(num_experts=4)
GROUPED = TEXT | ROUTED | dict(n_routed_experts=4, n_group=1, topk_group=1)
DELTA = dict(
    layer_types=["linear_attention", "full_attention"], linear_key_head_dim=128, linear_value_head_dim=128,
    linear_num_key_heads=1, linear_num_value_heads=2,
)  # fmt: skip
DELTA_MOE = QWEN_MOE | DELTA | dict(shared_expert_intermediate_size=128)
MROPE = dict(
    rope_parameters=dict(
        rope_type="default", rope_theta=1e4, mrope_section=[12, 10, 10], partial_rotary_factor=1.0
    )
)
GEMMA = TEXT | dict(
    layer_types=["sliding_attention", "full_attention"], sliding_window=32, query_pre_attn_scalar=64
)
GEMMA4 = GEMMA | dict(global_head_dim=64, hidden_size_per_layer_input=0)
LLAMA4 = TEXT | dict(intermediate_size=128, intermediate_size_mlp=256, num_local_experts=4)
LATENT = dict(
    num_key_value_heads=4,
    q_lora_rank=128,
    kv_lora_rank=128,
    qk_rope_head_dim=64,
    qk_nope_head_dim=64,
    v_head_dim=64,
)
MAMBA = dict(mamba_num_heads=8, mamba_head_dim=64, ssm_state_size=128, n_groups=2, chunk_size=64)

TOWER = dict(hidden_size=96, intermediate_size=128, num_hidden_layers=1, num_attention_heads=2, patch_size=4)
QWEN_TOWER = dict(
    depth=1,
    hidden_size=64,
    intermediate_size=128,
    num_heads=2,
    patch_size=4,
    out_hidden_size=256,
    num_position_embeddings=16,
)
DEEP_TOWER = QWEN_TOWER | dict(deepstack_visual_indexes=[0])


def without(fields, *names):
    return {name: value for name, value in fields.items() if name not in names}


def seeing(text, tower, **more):
    return dict(text_config=text, vision_config=tower, **more)


# By model type: the class, and its config's arguments.
MODELS = {
    "llama": ("LlamaForCausalLM", TEXT),
    "mistral": ("MistralForCausalLM", TEXT),
    "qwen2": ("Qwen2ForCausalLM", TEXT),
    "qwen3": ("Qwen3ForCausalLM", TEXT),
    "phi3": ("Phi3ForCausalLM", TEXT),
    "mixtral": ("MixtralForCausalLM", TEXT | dict(intermediate_size=128, num_local_experts=4)),
    "qwen3_moe": ("Qwen3MoeForCausalLM", QWEN_MOE),
    "qwen3_next": ("Qwen3NextForCausalLM", DELTA_MOE),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", TEXT | DELTA | MROPE),
    "qwen3_5_moe_text": ("Qwen3_5MoeForCausalLM", DELTA_MOE | MROPE),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", seeing(TEXT | DELTA | MROPE, QWEN_TOWER)),
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", seeing(DELTA_MOE | MROPE, QWEN_TOWER)),
    "qwen3_vl": ("Qwen3VLForConditionalGeneration", seeing(TEXT | MROPE, DEEP_TOWER)),
    "qwen3_vl_moe": ("Qwen3VLMoeForConditionalGeneration",
        seeing(QWEN_MOE | MROPE | dict(moe_intermediate_size=96), DEEP_TOWER),
    ),
    "gemma3_text": ("Gemma3ForCausalLM", GEMMA),
    "gemma3": ("Gemma3ForConditionalGeneration",
        seeing(GEMMA, TOWER | dict(image_size=16), mm_tokens_per_image=4),
    ),
    "gemma4_text": ("Gemma4ForCausalLM",
        GEMMA4 | dict(enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=128),
    ),
    "gemma4": ("Gemma4ForConditionalGeneration",
        seeing(GEMMA4, TOWER | dict(num_key_value_heads=2, head_dim=48, position_embedding_size=16)),
    ),
    "llama4_text": ("Llama4ForCausalLM", LLAMA4),
    "llama4": ("Llama4ForConditionalGeneration",
        seeing(LLAMA4, TOWER | dict(image_size=16, vision_output_dim=64, projector_input_dim=64,
        projector_output_dim=64)),
    ),
    "deepseek_v3": ("DeepseekV3ForCausalLM", GROUPED | LATENT | dict(first_k_dense_replace=1)),
    "deepseek_v4": ("DeepseekV4ForCausalLM",
        without(GROUPED, "intermediate_size", "n_group", "topk_group") | dict(num_key_value_heads=1,
        qk_rope_head_dim=16, q_lora_rank=128, o_groups=2, o_lora_rank=128, num_hash_layers=0,
        compress_ratios=[0, 0]),
    ),
    "glm4_moe": ("Glm4MoeForCausalLM", GROUPED),
    "gpt_oss": ("GptOssForCausalLM", TEXT | dict(num_local_experts=4, num_experts_per_tok=2)),
    "nemotron_h": ("NemotronHForCausalLM",
        without(GROUPED, "num_hidden_layers") | MAMBA | dict(layers_block_type=["mamba", "attention", "mlp",
        "moe"], moe_shared_expert_intermediate_size=128),
    ),
    "granitemoe": ("GraniteMoeForCausalLM", TEXT | dict(intermediate_size=128, num_local_experts=4)),
    "minimax_m3_vl": ("MiniMaxM3SparseForConditionalGeneration",
        seeing(TEXT | dict(rotary_dim=32, dense_intermediate_size=256, shared_intermediate_size=128,
        intermediate_size=128, num_local_experts=4, num_experts_per_tok=2, moe_layer_freq=[0, 1]),
        without(TOWER, "patch_size"), projector_hidden_size=128),
    ),
    "falcon": ("FalconForCausalLM", without(TEXT, "head_dim")),
    "gpt2": ("GPT2LMHeadModel",
        dict(vocab_size=VOCABULARY, n_embd=256, n_layer=2, n_head=4, bos_token_id=1, eos_token_id=2),
    ),
    "whisper": ("WhisperForConditionalGeneration",
        dict(vocab_size=VOCABULARY, d_model=128, num_mel_bins=16, max_source_positions=8, encoder_layers=1,
        decoder_layers=1, encoder_attention_heads=2, decoder_attention_heads=2, encoder_ffn_dim=128,
        decoder_ffn_dim=128, pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1,
        begin_suppress_tokens=None),
    ),
    "t5": ("T5ForConditionalGeneration",
        dict(vocab_size=VOCABULARY, d_model=128, d_kv=32, d_ff=128, num_layers=1, num_heads=4,
        decoder_start_token_id=0),
    ),
}  # fmt: skip

# Published checkpoints hold these beside the model: a copy of its last block under another name.
DRAFTS = {"qwen3_5": "mtp.layers.0.", "deepseek_v3": "model.layers.61.", "glm4_moe": "model.layers.46."}
STACKED = {
    "qwen3_5_moe"
}  # Its published checkpoints have stacks, where Transformers would save separate experts.


def model_class(name):
    return getattr(transformers, MODELS[name][0])


def build(name, **changes):
    """Rows differ in size, so that a misplaced scale shows."""
    torch.manual_seed(0)
    kind = model_class(name)
    model = kind(kind.config_class(**MODELS[name][1] | changes)).eval()
    for key, parameter in model.named_parameters():
        if key.endswith("bias") and "dt_bias" not in key:
            parameter.data = torch.randn_like(parameter) * 0.05
        elif parameter.dim() >= 2 and "conv" not in key:
            parameter.data = torch.randn_like(parameter) * (
                0.02 + 0.03 * torch.rand(*parameter.shape[:-1], 1)
            )
        parameter.data = parameter.data.bfloat16()
    return model


def save(name, folder):
    build(name).save_pretrained(folder, save_original_format=name not in STACKED)
    if name in DRAFTS:
        tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
        for key, value in list(tensors.items()):
            if ".layers.1." in key and "visual" not in key:
                tensors[DRAFTS[name] + key.partition(".layers.1.")[2]] = value.clone()
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def prompt(length=24):
    return torch.randint(3, 400, (1, length), generator=torch.Generator().manual_seed(1))


@torch.no_grad()
def logits_of(model, ids=None):
    ids = (prompt() if ids is None else ids).to(model.device)
    inputs = {"input_ids": ids, "use_cache": False}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    if model.config.model_type == "whisper":
        del inputs["input_ids"]
        inputs["input_features"] = (
            torch.linspace(-9, 9, 256).sin().view(1, 16, 16).to(model.device, model.dtype)
        )
    return model(**inputs).logits[0].float().cpu()


def stock(name, folder, dtype=torch.float32):
    """Transformers alone, which only logs the weights that it leaves random."""
    model, info = model_class(name).from_pretrained(folder, dtype=dtype, output_loading_info=True)
    if info["missing_keys"]:
        raise KeyError(f"left random: {sorted(info['missing_keys'])[:3]}")
    return model


def typical_error(found, expected):
    """The median over tokens, since a router's choice may flip on rounding."""
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()
