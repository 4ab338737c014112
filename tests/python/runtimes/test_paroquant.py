"""Rotations in z-lab's form, against the `paroquant` package's own tables and kernel."""

import ctypes
import subprocess
from importlib.resources import files

import nybble
import pytest
import torch
import transformers
from paroquant.optim.rotation import transform_to_kernel_data

from architectures import save
from support import logits, relative_error, run, tensors_of, write_checkpoint

ROTATIONS = 3

# One group of one token, by the calls of their CUDA kernel. Each loop stands for its 64 threads.
DRIVER = f"""
extern "C" void rotate(const float* x, float* y, const int16_t* pairs, const float* theta, int cols) {{
  using Access = RotateAccess<float>;
  for (int g = 0; g < cols / 128; ++g) {{
    float group[128], angles[64][{ROTATIONS}];
    int places[64][{ROTATIONS}];
    for (int t = 0; t < 64; ++t) {{
      Access::load_group<1, 128, false>(group, x, nullptr, 1, cols, 0, g, t);
      Access::load_coeffs<{ROTATIONS}, 128>(angles[t], places[t], pairs, theta, cols, g, t);
    }}
    for (int r = 0; r < {ROTATIONS}; ++r)
      for (int t = 0; t < 64; ++t) Access::apply_one<1>(group, places[t][r], angles[t][r]);
    for (int t = 0; t < 64; ++t) Access::store_group<1, 128>(y, group, 1, cols, 0, g, t);
  }}
}}"""


@pytest.fixture(scope="module")
def rotate(tmp_path_factory):
    """Their float kernel, cut out of the installed header and built for the CPU."""
    header = (files("paroquant") / "kernels" / "cuda" / "rotation.cuh").read_text()
    start = header.index("template <> struct RotateAccess<float>")
    code = "#include <cmath>\n#include <cstdint>\ntemplate <class> struct RotateAccess;\n"
    code += header[start : header.index("\n};", start) + 3] + DRIVER
    library = tmp_path_factory.mktemp("paroquant") / "rotate.so"
    flags = ["-shared", "-fPIC", "-D__device__=", "-D__sincosf=sincosf", "-xc++", "-", "-o", library]
    subprocess.run(["c++", *flags], input=code, text=True, check=True)

    def rotated(rows, pairs, theta):
        out, function = torch.empty_like(rows), ctypes.CDLL(library).rotate
        for tensors in zip(rows, out, strict=True):
            pointers = (ctypes.c_void_p(one.data_ptr()) for one in (*tensors, pairs, theta))
            function(*pointers, rows.shape[1])
        return out

    return rotated


def tables_for(cols):
    """Like trained ones, they leave some channels without a partner."""
    starts = torch.arange(0, cols, 128)[:, None]
    pairs = [(torch.rand(len(starts), 128).argsort()[:, :120] + starts).view(-1, 2) for _ in range(ROTATIONS)]
    pairs, theta, _ = transform_to_kernel_data(pairs, [torch.randn(len(one)) for one in pairs])
    return {"pairs": pairs, "theta": theta.half(), "channel_scales": (torch.rand(1, cols) + 0.5).half()}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Qwen3.5 in BF16, and an INT4 checkpoint of it as z-lab publishes them."""
    root, tensors = tmp_path_factory.mktemp("qwen"), {}
    save("qwen3_5", root / "bf16")
    for name, weight in tensors_of(root / "bf16").items():
        module = name.removesuffix(".weight")
        if (
            ".layers." in name
            and weight.dim() == 2
            and not module.endswith(("_a", "_b"))
            and "mtp" not in name
        ):
            parts = tables_for(weight.shape[1]) | {
                "qweight": torch.zeros(weight.shape[1], 4, dtype=torch.int32)
            }
            tensors |= {f"{module}.{part}": value for part, value in parts.items()}
    config = {"quantization_config": {"quant_method": "paroquant"}}
    return root / "bf16", write_checkpoint(root / "int4", tensors, config)


def test_imported_rotations_give_what_their_runtime_computes(folders, rotate, tmp_path):
    (source, trained), out = folders, tmp_path / "out"
    assert run("quantize", source, out, "--format", "MXFP4", "--rotations", trained, "--device", "cpu") == 0
    original, theirs, ours = map(tensors_of, (source, trained, out))
    model = nybble.from_pretrained(out, dtype=torch.float32)
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nybble.Linear)}
    assert layers.keys() == {name.removesuffix(".theta") for name in theirs if name.endswith(".theta")}
    assert nybble._core.Checkpoint(str(out)).dialect == "paroquant"

    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name, layer in layers.items():
        pairs, theta, scales = (theirs[f"{name}.{part}"] for part in ("pairs", "theta", "channel_scales"))
        assert all(
            torch.equal(ours[key], theirs[key])
            for key in theirs
            if key.startswith(name + ".") and key in ours
        )
        codes = torch.stack([ours[f"{name}.weight"] & 15, ours[f"{name}.weight"] >> 4], -1).flatten(1).long()
        steps = torch.exp2(ours[f"{name}.weight_scale"].float() - 127).repeat_interleave(32, 1)
        stored = torch.cat([levels, -levels])[codes] * steps
        wanted = rotate(original[f"{name}.weight"].float() / scales, pairs, theta.float())
        assert relative_error(stored, wanted) < 0.13
        x = torch.randn(2, layer.in_features)
        assert relative_error(layer(x), rotate(x * scales, pairs, theta.float()) @ stored.T) < 1e-5

    twin = transformers.AutoModelForImageTextToText.from_pretrained(source)
    nybble.quantize_(twin, "mxfp4", rotations=trained)
    assert torch.equal(logits(twin), logits(nybble.from_pretrained(out)))


def test_rotations_that_do_not_fit_are_named(folders, tiny_llama, tmp_path, capfd):
    source, trained = folders
    tensors = tensors_of(trained)
    key = min(name for name in tensors if name.endswith(".pairs"))
    stem = key.removesuffix("pairs")
    for message, format, changed in (
        ("expected mxfp4", "nvfp4", tensors),
        ("each channel of a group of 128 once", "mxfp4", tensors | {key: tensors[key] * 0}),
        ("found shapes", "mxfp4", tensors | {key: tensors[key][:, :128]}),
        (
            "no scale of zero",
            "mxfp4",
            tensors | {stem + "channel_scales": tensors[stem + "channel_scales"] * 0},
        ),
        ("expected its pairs", "mxfp4", {name: one for name, one in tensors.items() if name != key}),
        ("for this model's layers", "mxfp4", {"other.theta": tensors[key]}),
        ("channel_scales of ParoQuant's layers", "mxfp4", tensors_of(tiny_llama)),
    ):
        folder = write_checkpoint(tmp_path / "changed", changed)
        assert run("quantize", source, tmp_path / "out", "--format", format, "--rotations", folder) == 1
        assert message in capfd.readouterr().err
    assert not (tmp_path / "out").exists()
