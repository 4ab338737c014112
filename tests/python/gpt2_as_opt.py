"""GPT-2's weights in OPT's classes, which compute the same function with `nn.Linear` in place of Conv1D.

python tests/python/gpt2_as_opt.py openai-community/gpt2 FOLDER
"""

import sys

import torch
import transformers

NORMS = {"ln_1": "self_attn_layer_norm", "ln_2": "final_layer_norm"}
PROJECTIONS = {
    "attn.c_attn": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attn.c_proj": ["self_attn.out_proj"],
    "mlp.c_fc": ["fc1"],
    "mlp.c_proj": ["fc2"],
}


@torch.no_grad()
def convert(source, folder):
    gpt2 = transformers.GPT2LMHeadModel.from_pretrained(source)
    old, sizes = gpt2.transformer, gpt2.config
    config = transformers.OPTConfig(
        vocab_size=sizes.vocab_size,
        hidden_size=sizes.n_embd,
        ffn_dim=4 * sizes.n_embd,
        num_hidden_layers=sizes.n_layer,
        num_attention_heads=sizes.n_head,
        max_position_embeddings=sizes.n_positions,
        activation_function=sizes.activation_function,
        dropout=0.0,
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], sizes.eos_token_id),
    )
    opt = transformers.OPTForCausalLM(config).eval()
    new = opt.model.decoder
    new.embed_tokens.weight.copy_(old.wte.weight)
    new.embed_positions.weight[2:] = old.wpe.weight  # OPT counts positions from 2.
    new.final_layer_norm.load_state_dict(old.ln_f.state_dict())
    for theirs, ours in zip(old.h, new.layers, strict=True):
        for name, target in NORMS.items():
            ours.get_submodule(target).load_state_dict(theirs.get_submodule(name).state_dict())
        for name, targets in PROJECTIONS.items():
            layer, count = theirs.get_submodule(name), len(targets)
            parts = zip(targets, layer.weight.T.chunk(count), layer.bias.chunk(count), strict=True)
            for target, weight, bias in parts:
                ours.get_submodule(target).load_state_dict({"weight": weight, "bias": bias})
    ids = torch.arange(100, 116)[None]
    torch.testing.assert_close(opt(ids).logits, gpt2(ids).logits, rtol=1e-4, atol=1e-3)
    opt.bfloat16().save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return folder


if __name__ == "__main__":
    convert(*sys.argv[1:])
