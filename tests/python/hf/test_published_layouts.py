"""Layouts that published checkpoints have, made here by a quantiser that shares nothing with nybble's."""

import json

import nybble
import pytest
import torch
from comfy_kitchen.tensor.int8_utils import _build_hadamard
from safetensors.torch import save_file

import architectures
from architectures import logits_of, stock, typical_error
from support import add_tokenizer, converted, quantized, relative_error, run, tensors_of, write_checkpoint

FP8, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def in_tiles(weight, rows=128, cols=128):
    """Codes, scales that are powers of two, and values. It takes stacks too."""
    peaks = torch.nn.functional.max_pool2d(weight.float().abs()[None], (rows, cols), ceil_mode=True)[0]
    scales = (peaks / 448).log2().ceil().exp2()
    steps = scales.repeat_interleave(rows, -2).repeat_interleave(cols, -1)[
        ..., : weight.shape[-2], : weight.shape[-1]
    ]
    codes = (weight / steps).to(FP8)
    return codes, scales, codes.float() * steps


def random_mxfp4(weight):
    nibbles, exponents = (
        torch.randint(16, weight.shape),
        torch.randint(119, 122, (len(weight), weight.shape[1] // 32)),
    )
    values = E2M1[nibbles] * (exponents - 127.0).exp2().repeat_interleave(32, 1)
    return (nibbles[:, 0::2] + 16 * nibbles[:, 1::2]).byte(), exponents.byte(), values


def published(name, folder, store, quantization, **more):
    """`store(key, weight)` gives None, or the tensors and the values.

    Returns the folder and the true logits.
    """
    plain = architectures.save(name, folder / "plain")
    config, packed, values = json.loads((plain / "config.json").read_text()), {}, tensors_of(plain)
    for key, weight in list(values.items()):
        stored = store(key, weight) if weight.dim() >= 2 else None
        packed |= stored[0] if stored else {key: weight}
        values[key] = stored[1] if stored else weight
    expected = logits_of(stock(name, write_checkpoint(plain, values)))
    return write_checkpoint(
        folder / "packed", packed, config | {"quantization_config": quantization} | more
    ), expected


def tiled(wanted, suffix="_scale_inv", tile=(128, 128), dtype=torch.float32):
    def store(key, weight):
        if not wanted(key):
            return None
        codes, scales, values = in_tiles(weight, *tile)
        name = key.removesuffix("weight") + "scale" if suffix == ".scale" else key + suffix
        return {key: codes, name: scales.to(dtype)}, values

    return store


def is_projection(key):
    return "_proj" in key and not any(
        word in key for word in ("visual", "vision", "proj_a", "proj_b", "projector")
    )


def with_mxfp4_experts(rest, scale, dtype):
    def store(key, weight):
        if ".experts." not in key:
            return rest(key, weight)
        codes, exponents, values = random_mxfp4(weight)
        return {key: codes.view(dtype), key.removesuffix("weight") + scale: exponents.view(E8M0)}, values

    return store


QUARK_TILES = {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": [128, 128]}}
V4_DENSE = tiled(lambda key: "attn.w" in key or "shared_experts" in key, ".scale", dtype=E8M0)
LAYOUTS = {
    "a packed draft block": ("qwen3_5", tiled(is_projection), BLOCK_FP8),
    "a numbered draft block": ("glm4_moe", tiled(is_projection), BLOCK_FP8),
    "stacks": ("qwen3_5_moe", tiled(is_projection), BLOCK_FP8),
    "transposed stacks": ("llama4_text", tiled(is_projection), BLOCK_FP8),
    "stacks that are weights": ("granitemoe", tiled(lambda key: "put_linear" in key), BLOCK_FP8),
    "tiles of 32": (
        "llama",
        tiled(is_projection, tile=(32, 32)),
        BLOCK_FP8 | {"weight_block_size": [32, 32]},
    ),
    "rows, by fbgemm": ("llama", tiled(is_projection, "_scale", (1, 256)), {"quant_method": "fbgemm_fp8"}),
    "an embedding": ("gemma3_text", tiled(lambda key: is_projection(key) or "embed" in key), BLOCK_FP8),
    "joined gate and up": ("minimax_m3_vl", tiled(is_projection), BLOCK_FP8),
    "ModelOpt's tiles": ("llama", tiled(is_projection), {"quant_method": "modelopt", "quant_algo": "FP8_PB"}),
    "Quark's tiles": (
        "llama",
        tiled(is_projection, "_scale"),
        {"quant_method": "quark", "global_quant_config": QUARK_TILES},
    ),
    "MXFP4 experts": (
        "qwen3_moe",
        with_mxfp4_experts(tiled(is_projection), "weight_scale", torch.uint8),
        BLOCK_FP8 | {"store_dtype": "mxfp4"},
    ),
    "DeepSeek-V4": ("deepseek_v4", with_mxfp4_experts(V4_DENSE, "scale", torch.int8), BLOCK_FP8),
}


@pytest.mark.filterwarnings("ignore:.*(not packed|expanded)")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_loads_converts_and_saves(layout, tmp_path):
    name, store, quantization = LAYOUTS[layout]
    folder, expected = published(name, tmp_path, store, quantization)
    model = nybble.from_pretrained(folder, dtype=torch.float32)
    assert typical_error(logits_of(model), expected) < 1e-4
    values = tensors_of(converted(folder, "f32"))
    for source in (folder, converted(folder, "compressed-tensors")):
        assert typical_error(logits_of(stock(name, converted(source, "f32"))), expected) < 1e-5

    model.save_pretrained(tmp_path / "saved")
    assert (
        typical_error(logits_of(nybble.from_pretrained(tmp_path / "saved", dtype=torch.float32)), expected)
        < 1e-4
    )
    again = tensors_of(converted(tmp_path / "saved", "f32"))
    for key in filter(lambda key: key.startswith(architectures.DRAFTS.get(name, "-")), values):
        assert torch.equal(again[key].float(), values[key].float()), key


@pytest.mark.parametrize("method", ["rtn", "calibrated"])
@pytest.mark.parametrize("name", ["glm4_moe", "llama4_text"])
def test_quantising_from_fp8_is_quantising_its_values(name, method, tmp_path):
    folder, _ = published(name, tmp_path, tiled(is_projection), BLOCK_FP8)
    (text := tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 8)
    options = ["--format", "nvfp4", "--method", method, "--ignore", "*.o_proj"]
    options += ["--text", text, "--tokens", 256] if method == "calibrated" else []
    for source, target in ((add_tokenizer(folder), "direct"), (converted(folder, "bf16"), "by_bf16")):
        assert run("quantize", source, tmp_path / target, *options) == 0
    direct, by_bf16 = (tensors_of(converted(tmp_path / target, "f32")) for target in ("direct", "by_bf16"))
    assert direct.keys() == by_bf16.keys()
    assert all(torch.equal(direct[key].float(), value.float()) for key, value in by_bf16.items())
    model = nybble.from_pretrained(tmp_path / "direct")
    formats = {
        key.rpartition(".")[2]: getattr(module, "format", None) for key, module in model.named_modules()
    }
    assert (formats["o_proj"], formats["q_proj"], formats["experts"]) == ("fp8_block", "nvfp4", "nvfp4")


@pytest.mark.parametrize("overlay", ["a-first.safetensors", "z-last.safetensors"])
def test_the_index_decides_between_copies(overlay, tmp_path):
    folder, expected = published("llama", tmp_path, tiled(is_projection), BLOCK_FP8)
    tensors = tensors_of(folder)
    fresh = {
        key: value for key, value in tensors.items() if "0.mlp.up_proj" in key or key == "model.norm.weight"
    }
    (folder / "model.safetensors").unlink()
    save_file(
        tensors | {key: (value.float() / 2).to(value.dtype) for key, value in fresh.items()},
        folder / "main.safetensors",
    )
    save_file(fresh, folder / overlay)
    index = {"weight_map": {key: overlay if key in fresh else "main.safetensors" for key in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.warns(UserWarning, match="in several shards"):
        assert typical_error(logits_of(nybble.from_pretrained(folder, dtype=torch.float32)), expected) < 1e-4


@pytest.mark.parametrize("dialect", ["compressed-tensors", "modelopt", "quark", "block-fp8", "gpt-oss"])
def test_an_unknown_key_is_refused(dialect, tmp_path):
    name, format = {"gpt-oss": ("gpt_oss", "mxfp4"), "block-fp8": ("llama", "fp8_block")}.get(
        dialect, ("llama", "fp8")
    )
    folder = quantized(architectures.save(name, tmp_path / "plain"), tmp_path, format, dialect)
    (folder / "hf_quant_config.json").unlink(missing_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= {"switched_off": False, "weight_order": "shuffled"}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(nybble.Error, match='found "weight_order"'):
        nybble.from_pretrained(folder)


@pytest.mark.parametrize(
    ("k", "v"),
    [
        ("k_proj.output_scale", "v_proj.output_scale"),
        ("k_proj.k_scale", "v_proj.v_scale"),
        ("kv_scale", "kv_scale"),
    ],
)
def test_cache_scales_travel_under_each_dialects_names(k, v, tmp_path, capfd):
    folder, attention = (
        quantized(architectures.save("llama", tmp_path / "plain"), tmp_path, "fp8", "quark"),
        "model.layers.0.self_attn",
    )
    scales = {f"{attention}.{k}": torch.tensor(0.5), f"{attention}.{v}": torch.tensor(0.25)}
    write_checkpoint(folder, tensors_of(folder) | scales)
    for dialect, leaf in (
        ("compressed-tensors", "k_scale"),
        ("modelopt", "k_proj.k_scale"),
        ("quark", "k_proj.output_scale"),
    ):
        folder = converted(folder, dialect)
        assert tensors_of(folder)[f"{attention}.{leaf}"] == scales[f"{attention}.{k}"]
    nybble.from_pretrained(folder).save_pretrained(tmp_path / "saved")
    assert tensors_of(tmp_path / "saved")[f"{attention}.v_proj.output_scale"] == 0.25

    write_checkpoint(folder, tensors_of(folder) | {f"{attention}.q_proj.output_scale": torch.tensor(1.0)})
    assert run("convert", folder, tmp_path / "out", "--to", "modelopt") == 1
    assert "q_proj.output_scale: modelopt has no place" in capfd.readouterr().err


def mark(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def comfy_model(folder, fields, header=None):
    tensors = {
        "fc.weight": torch.randn(16, 128, generator=torch.Generator().manual_seed(0)).to(FP8),
        "fc.weight_scale": torch.tensor(0.5),
        "fc.comfy_quant": mark(format="float8_e4m3fn", **fields),
        "embed.weight": torch.arange(-64, 64, dtype=torch.int8).view(4, 32),
        "embed.weight_scale": torch.tensor([[1.0], [2], [3], [4]]),
        "embed.comfy_quant": mark(format="int8_tensorwise"),
    }
    metadata = header and {"_quantization_metadata": json.dumps({"layers": {"fc": header}})}
    model = torch.nn.ModuleDict({"fc": torch.nn.Linear(128, 16, False), "embed": torch.nn.Embedding(4, 32)})
    with pytest.warns(UserWarning, match="expanded: embed"):
        nybble.load_into(
            model, write_checkpoint(folder, tensors, metadata=metadata), activations="checkpoint"
        )
    assert torch.equal(model["embed"].weight, tensors["embed.weight"] * tensors["embed.weight_scale"])
    return model["fc"], tensors["fc.weight"].float() / 2


def test_comfyui_marks(tmp_path):
    x, exact = torch.randn(3, 128), {"full_precision_matrix_mult": True}
    layer, weight = comfy_model(
        tmp_path, exact, {"format": "float8_e4m3fn", "convrot": True, "convrot_groupsize": 64}
    )
    assert relative_error(layer(x), (x.view(3, 2, 64) @ _build_hadamard(64)).flatten(1) @ weight.T) < 1e-5
    assert run("convert", tmp_path, tmp_path.with_name("lost"), "--to", "comfyui") == 1
    assert (
        run(
            "verify",
            write_checkpoint(
                tmp_path,
                tensors_of(tmp_path),
                metadata={"_quantization_metadata": '{"layers": {"fc": "mxfp8"}}'},
            ),
        )
        == 1
    )


def test_an_input_scale_of_zero_is_not_inverted(tmp_path, capfd):
    model = torch.nn.ModuleDict({"fc": torch.nn.Linear(32, 32)})
    folder = quantized(
        write_checkpoint(tmp_path / "plain", model.state_dict()), tmp_path, "nvfp4", "modelopt"
    )
    write_checkpoint(
        folder,
        tensors_of(folder) | {"fc.input_scale": torch.tensor(0.0)},
        hf_quant_config={"quant_algo": "NVFP4"},
    )
    assert run("convert", folder, tmp_path / "out", "--to", "compressed-tensors") == 1
    assert "fc.input_scale is 0" in capfd.readouterr().err
    assert "fc.input_global_scale" not in tensors_of(converted(folder, "compressed-tensors", "--requantize"))
