"""AMD Quark, both ways. Stock Transformers loads its checkpoints with its code."""

import importlib

import nybble
import pytest
import torch
import transformers

from support import converted, dense_weights, llama, quantized, relative_error

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def quark():
    with torch.compiler.set_stance(
        "force_eager"
    ):  # Inductor fails on its operations once it has compiled other code.
        yield importlib.import_module("quark.torch")  # Slow, and it compiles an extension.


def their_layers(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def assert_same_weights(folder):
    ours, layers = dense_weights(folder, "bf16"), their_layers(folder)
    assert len(layers) >= 7
    for name, layer in layers.items():
        assert torch.equal(layer._get_qweight(layer.weight).bfloat16(), ours[f"{name}.weight"]), name


@pytest.mark.parametrize("scheme", ["mxfp4", "fp8", "ptpc_fp8"])
def test_we_decode_run_and_rewrite_what_it_exports(quark, tmp_path, scheme):
    quantizer = quark.ModelQuantizer(quark.LLMTemplate.get("llama").get_config(scheme=scheme))
    model = quantizer.quantize_model(llama(), torch.utils.data.DataLoader(torch.randint(96, (2, 16))))
    folder = tmp_path / "theirs"
    quark.export_safetensors(quantizer.freeze(model), folder)
    assert_same_weights(folder)

    x, name = torch.randn(1, 5, 256).bfloat16(), "model.layers.0.mlp.up_proj"
    expected = their_layers(folder)[name](x)
    assert (
        relative_error(their_layers(converted(converted(folder, "nybble"), "quark"))[name](x), expected)
        < 0.02
    )
    found, exact = (
        nybble.from_pretrained(folder, activations=mode).get_submodule(name)(x)
        for mode in ("checkpoint", "auto")
    )
    # With a static FP8 scale it rounds each quotient to bfloat16 first, which moves some codes.
    assert relative_error(found, expected) < (0.9 if scheme == "fp8" else 0.7) * relative_error(
        exact, expected
    )


@pytest.mark.parametrize("format", ["mxfp4", "fp8", "fp8_tensor"])
def test_it_decodes_what_we_write(quark, tiny_llama, tmp_path, format):
    assert_same_weights(quantized(tiny_llama, tmp_path, format, "quark"))
