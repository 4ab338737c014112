"""The fused decoder, beside the models that it stands for."""

from pathlib import Path

import nybble
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import architectures
from support import fused_logits, logits, model_of, relative_error, set_activations, with_extras

SIZES = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8,
}
FAMILIES = [
    ("Llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3 | {"rope_theta": 100.0}}),
    ("Qwen2", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}),
    ("Qwen3", {"head_dim": 128, "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}),
    ("Mistral", {"sliding_window": 4, "head_dim": 32}),
]


def on(device, model, format="nvfp4", ignore=("*.1.self_attn.o_proj",)):
    """With every norm and bias telling. The CPU runs in float32, which leaves no room for a fault."""
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += torch.randn_like(parameter) * 0.2
    model.to(device, torch.float32 if device == "cpu" else torch.bfloat16)
    nybble.quantize_(model, format, ignore=ignore)
    return model


def assert_agrees(found, expected):
    errors = (found.double() - expected).norm(dim=-1) / expected.double().norm(dim=-1)
    assert errors.max() < (1e-4 if found.dtype == torch.float32 else 0.05)


@pytest.mark.parametrize(("family", "options"), FAMILIES)
def test_each_family(device, family, options):
    model = on(device, model_of(family, **SIZES, **options))
    assert_agrees(fused_logits(model), logits(model))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
def test_rotated_layers(device, family):
    model = on(device, architectures.build(family), "mxfp4")
    for layer in model.modules():
        if isinstance(layer, nybble.Linear):
            with_extras(layer, 8)
    assert_agrees(fused_logits(model), logits(model))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "gemma3_text"])
@torch.no_grad()
def test_quantised_activations(device, family):
    """A last bit can move an input by a whole step, so the two only come nearer than the exact model."""
    model, ids = on(device, architectures.build(family), "mxfp4"), architectures.prompt(24).to(device)
    exact = model(ids).logits
    set_activations(model, "mxfp4")
    expected, found = model(ids).logits, fused_logits(model, ids)
    error, loss = ((other - expected).float().norm(dim=-1).median() for other in (found, exact))
    assert error < 0.7 * loss


@torch.no_grad()
def test_contexts_from_1_to_8192(device):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = on(device, model_of("Qwen3", **SIZES | sizes, head_dim=64))
    ids = torch.randint(96, (1, 8192), device=device)
    expected, x = model(ids).logits[0], model.model.embed_tokens(ids[0])
    assert_agrees(model.lm_head(nybble.Decoder.from_model(model, capacity=1).step(x[:1])), expected[:1])
    lengths = [1, 16, 127, 128, 1000, 4095, 8191]
    decoder = nybble.Decoder.from_model(model, capacity=8192, sequences=len(lengths))
    for length, hidden in zip(lengths, decoder.prefill([x[:length] for length in lengths]), strict=True):
        assert_agrees(model.lm_head(hidden), expected[:length])
    assert_agrees(model.lm_head(decoder.step(x[lengths])), expected[lengths])
    with pytest.raises(nybble.Error, match="a full cache of 8192"):
        decoder.step(x[lengths])


@torch.no_grad()
def test_a_batch_invariant_step(device):
    model = model_of("Llama", **SIZES).to(device)
    nybble.quantize_(model)
    x = torch.randn(5, 140, 256, device=device).bfloat16()

    def last(sequences):
        decoder = nybble.Decoder.from_model(model, capacity=140, sequences=sequences)
        return [decoder.step(token) for token in x[:sequences].unbind(1)][-1][0]

    previous = nybble.set_batch_invariant(True)
    try:
        assert torch.equal(last(1), last(5))
    finally:
        nybble.set_batch_invariant(previous)


@pytest.mark.network
@torch.no_grad()
def test_real_weights(device, language_model):
    """Fused in bfloat16 is as close to unfused in float32 as unfused in bfloat16 is.

    The measure is the KL divergence, since the logits' own error is mostly an offset that a few tokens get.
    """
    model = transformers.AutoModelForCausalLM.from_pretrained(language_model, dtype=torch.float32)
    nybble.quantize_(model)
    text = (Path(__file__).parents[3] / "LICENSE").read_text().split()
    ids = transformers.AutoTokenizer.from_pretrained(language_model)(
        " ".join(text[30:80]), return_tensors="pt"
    ).input_ids
    exact = model(ids).logits
    assert relative_error(fused_logits(model, ids), exact) < 1e-4

    def divergence(found):
        found, expected = (side[0].cpu().float().log_softmax(-1) for side in (found, exact))
        return functional.kl_div(found, expected, reduction="batchmean", log_target=True)

    model, ids = model.to(device, torch.bfloat16), ids.to(device)
    assert divergence(fused_logits(model, ids)) < 1.5 * divergence(model(ids).logits) < 0.01


class S2Block(nn.Module):
    """Our stand-in for a slow block of S2-Pro: its names, its roundings, and its adjacent rotary pairs."""

    def __init__(self):
        super().__init__()
        linear = lambda inputs, outputs: nn.Linear(inputs, outputs, bias=False)  # noqa: E731
        self.attention = nn.ModuleDict(
            {
                "wqkv": linear(256, 768),
                "wo": linear(512, 256),
                "q_norm": nn.RMSNorm(128, 1e-6),
                "k_norm": nn.RMSNorm(128, 1e-6),
            }
        )
        self.feed_forward = nn.ModuleDict(
            {"w1": linear(256, 384), "w3": linear(256, 384), "w2": linear(384, 256)}
        )
        self.attention_norm, self.ffn_norm = nn.RMSNorm(256, 1e-6), nn.RMSNorm(256, 1e-6)

    def forward(self, x, turns):
        def normed(x, norm):
            return functional.rms_norm(x.float(), [256], eps=1e-6).to(x) * norm.weight

        def turned(heads):
            return (
                torch.view_as_real(torch.view_as_complex(heads.float().unflatten(-1, (64, 2))) * turns)
                .flatten(-2)
                .to(x)
            )

        a, f = self.attention, self.feed_forward
        q, k, v = (
            a.wqkv(normed(x, self.attention_norm)).unflatten(-1, (6, 128)).transpose(1, 2).split([4, 1, 1], 1)
        )
        mixed = functional.scaled_dot_product_attention(
            turned(a.q_norm(q)), turned(a.k_norm(k)), v, is_causal=True, enable_gqa=True
        )
        h = x + a.wo(mixed.transpose(1, 2).flatten(2))
        n = normed(h, self.ffn_norm)
        return h + f.w2(functional.silu(f.w1(n)) * f.w3(n))


@torch.no_grad()
def test_s2_pro_blocks(device):
    layers = on(device, nn.ModuleList([S2Block(), S2Block()]), "mxfp8", ignore=())
    angles = torch.arange(9, device=device)[:, None] * 1e6 ** (-torch.arange(64, device=device) / 64)
    cos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()
    blocks = [
        nybble.Block(
            attention_norm=nybble.Norm(layer.attention_norm.weight),
            qkv=[layer.attention.wqkv],
            query_norm=nybble.Norm(layer.attention.q_norm.weight, style="torch"),
            key_norm=nybble.Norm(layer.attention.k_norm.weight, style="torch"),
            out=layer.attention.wo,
            mlp_norm=nybble.Norm(layer.ffn_norm.weight),
            gate=layer.feed_forward.w1,
            up=layer.feed_forward.w3,
            down=layer.feed_forward.w2,
        )
        for layer in layers
    ]
    decoder = nybble.Decoder(blocks, heads=4, kv_heads=1, cos=cos, sin=sin, adjacent_pairs=True)
    x = expected = torch.randn(1, 9, 256).to(layers[0].ffn_norm.weight) / 4
    for layer in layers:
        expected = layer(expected, torch.complex(cos.float(), sin.float()))
    assert_agrees(
        torch.cat([*decoder.prefill([x[0, :6]]), *map(decoder.step, x[:, 6:].unbind(1))]), expected[0]
    )
