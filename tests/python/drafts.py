"""Checkpoints with a block for multi-token prediction, under the names that Qwen publishes."""

import json

import nybble
import torch
from fused_families import telling
from safetensors.torch import save_file

import architectures
from support import run, tensors_of


def with_mtp_block(name, folder, policy=None, reference=False, **loading):
    """The block is that of another random model, which has only full attention."""
    plain, stacks = folder / "plain", {"save_original_format": name not in architectures.STACKED}
    telling(architectures.build(name)).save_pretrained(plain, **stacks)
    one = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    text = architectures.MODELS[name][1].get("text_config")
    donor = telling(architectures.build(name, **{"text_config": text | one} if text else one))
    donor.save_pretrained(folder / "donor", **stacks)
    block = {
        "mtp.layers.0." + key.partition(".layers.0.")[2]: value
        for key, value in tensors_of(folder / "donor").items()
        if ".layers.0." in key and "visual" not in key
    }
    body = donor.float().get_decoder()
    own = {f"pre_fc_norm_{part}": torch.randn(256) / 3 for part in ("embedding", "hidden")}
    own = {key: value.bfloat16() for key, value in (own | {"fc": torch.randn(256, 512) / 20}).items()}
    own["norm"] = body.norm.weight.detach().bfloat16()
    block |= {f"mtp.{key}.weight": value for key, value in own.items()}
    save_file(tensors_of(plain) | block, plain / "model.safetensors", {"format": "pt"})

    (folder / "policy.json").write_text(json.dumps({"rules": policy or [{}]}))
    assert (
        run("quantize", plain, folder / "packed", "--format", "nvfp4", "--policy", folder / "policy.json")
        == 0
    )
    model = nybble.from_pretrained(folder / "packed", **loading)

    def normed(x, key):
        return x * x.square().mean(-1, keepdim=True).add(body.norm.eps).rsqrt() * (1 + own[key].float())

    def logits(text, draft):
        """Those from which each token of the draft was chosen, with no cache."""
        hidden, tokens = model.get_decoder()(text[:, :-1]).last_hidden_state, text[:, 1:]
        for token in draft.split(1, 1):
            embedded = normed(model.get_input_embeddings()(tokens), "pre_fc_norm_embedding")
            x = torch.cat([embedded, normed(hidden, "pre_fc_norm_hidden")], -1) @ own["fc"].float().T
            last = body(inputs_embeds=x, use_cache=False).last_hidden_state[:, -1:]
            hidden, tokens = torch.cat([hidden, last], 1), torch.cat([tokens, token], 1)
        return model.lm_head(hidden[0, -draft.shape[1] :])

    return (model, logits) if reference else model
