import json

import nybble
import tokenizers
import torch
import transformers
from nybble._cli import main
from safetensors.torch import load_file, save_file


def run(*arguments):
    """The `nybble` command, in this process. Returns its exit code."""
    return main.run([str(argument) for argument in arguments])


def quantized(source, folder, format, dialect=None):
    target, options = (
        (folder / f"{format}-{dialect}", ["--dialect", dialect]) if dialect else (folder / format, [])
    )
    assert run("quantize", source, target, "--format", format, *options) == 0
    return target


def converted(source, to, *options):
    target = source.with_name(f"{source.name}-{to}")
    assert run("convert", source, target, "--to", to, "--overwrite", *options) == 0
    return target


def tensors_of(folder, stem="*"):
    return {
        key: value.clone()
        for file in folder.glob(f"{stem}.safetensors")
        for key, value in load_file(file).items()
    }


def dense_weights(source, to="f32"):
    return tensors_of(converted(source, to))


def write_checkpoint(folder, tensors, config=None, metadata=None, **other_files):
    folder.mkdir(exist_ok=True)
    save_file(
        {key: value.contiguous().clone() for key, value in tensors.items()},
        folder / "model.safetensors",
        metadata,
    )
    for name, contents in ({"config": config} | other_files).items():
        if contents is not None:
            (folder / f"{name}.json").write_text(json.dumps(contents))
    return folder


def model_of(family, **sizes):
    sizes = {
        "vocab_size": 96,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    } | sizes
    config = getattr(transformers, f"{family}Config")(
        architectures=[f"{family}ForCausalLM"], initializer_range=0.06, **sizes
    )
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval()
    for parameter in model.parameters():  # As in a loaded model, the rotary frequencies stay in float32.
        parameter.data = parameter.data.bfloat16()
    return model


def llama(**options):
    return model_of("Llama", hidden_size=256, intermediate_size=384, **options)


def gpt_oss():
    return model_of(
        "GptOss", hidden_size=128, intermediate_size=96, num_local_experts=3, num_experts_per_tok=2
    )


def s2_pro_like(depth, width=32):
    """Only the names and the kinds of its modules."""

    def block():
        linears = lambda *names: torch.nn.ModuleDict({n: torch.nn.Linear(width, width, False) for n in names})  # noqa: E731
        parts = {"attention": linears("wqkv", "wo"), "feed_forward": linears("w1", "w2", "w3")}
        return torch.nn.ModuleDict(parts | {"ffn_norm": torch.nn.RMSNorm(width)})

    stacks = {"layers": depth, "fast_layers": 2}
    parts = {name: torch.nn.ModuleList(block() for _ in range(count)) for name, count in stacks.items()}
    return torch.nn.ModuleDict(parts | {"fast_output": torch.nn.Linear(width, 8, False)}).bfloat16()


def logits(model):
    with torch.no_grad():
        return model(torch.arange(24, device=model.device).view(2, 12) * 7 % 96).logits


def fused_logits(model, ids=None, prompt=5):
    """As logits(), through a Decoder: a prompt, and then a step for each other token."""
    ids = torch.arange(24, device=model.device).view(2, 12) * 7 % 96 if ids is None else ids
    decoder = nybble.Decoder.from_model(model, capacity=ids.shape[1], sequences=len(ids))
    with torch.no_grad():
        x = model.model.embed_tokens(ids)
        first = torch.stack(decoder.prefill(list(x[:, :prompt])))
        return model.lm_head(
            torch.cat([first, *(decoder.step(token)[:, None] for token in x[:, prompt:].unbind(1))], 1)
        )


def set_activations(model, mode):
    for layer in model.modules():
        if isinstance(layer, nybble.Linear | nybble.Experts):
            layer.set_input_mode(layer.input_mode._replace(mode=mode))


def with_extras(layer, rotations=2, rank=0):
    """Gives a packed layer random rotations and channel scales, and perhaps a correction."""
    cols = layer.in_features
    extras = {
        "channel_scales": (torch.rand(cols) + 0.5).half(),
        "rotation_pairs": torch.rand(rotations, cols // 128, 128).argsort().flatten(1).short(),
        "rotation_angles": torch.randn(rotations, cols // 2).half(),
    }
    if rank:
        extras |= {
            "low_rank_down": torch.randn(rank, cols) / 20,
            "low_rank_up": torch.randn(layer.out_features, rank) / 4,
        }
    layer.load_state_dict(layer.state_dict() | {f"weight_{name}": value for name, value in extras.items()})
    return layer


def assert_is_product(y, x, layer):
    """Each element is the FP64 product, but for one rounding and F32 sums."""
    weight, x = layer.dequantize().double(), x.double()
    bias = 0 if layer.bias is None else layer.bias.double()
    exact = x @ weight.T + bias
    allowed = exact.abs() * torch.finfo(y.dtype).eps / 2 + (x.abs() @ weight.abs().T + abs(bias)) * 2**-16
    assert y.shape == exact.shape
    assert ((y.double() - exact).abs() <= allowed).all()


def relative_error(found, expected):
    found, expected = found.double().cpu(), expected.double().cpu()
    return ((found - expected).norm() / expected.norm()).item()


def add_tokenizer(folder, tokens=96, **special):
    """One token for each of so many printable characters. The others are dropped."""
    alphabet = ["Ġ", *map(chr, range(33, 127))][:tokens]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({letter: index for index, letter in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    return folder


def save_llava(folder, dtype=torch.bfloat16):
    tokenizer = transformers.AutoTokenizer.from_pretrained(add_tokenizer(folder))
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    template = "{% for m in messages %}{{ m.role }}:{% for p in m.content %}"
    template += "{{ p.text or '<image>' }}{% endfor %}{% endfor %}"
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    transformers.LlavaProcessor(
        images, tokenizer, 8, "default", chat_template=template, num_additional_image_tokens=1
    ).save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=16, patch_size=8, **sizes),
        text_config=transformers.LlamaConfig(vocab_size=96, **sizes),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    transformers.LlavaForConditionalGeneration(config).to(dtype).save_pretrained(folder)
    return folder


def packed_llama(format="nvfp4", **options):
    nybble.quantize_(model := llama(), format, **options)
    return model
