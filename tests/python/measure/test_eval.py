"""`nybble eval`, against the same figures from dense copies of the weights."""

import json
import shutil
import string
from xml.etree import ElementTree

import nybble
import pytest
import tokenizers
import torch
import transformers
from torch.nn import functional

from support import converted, model_of, quantized, run, tensors_of, write_checkpoint

LETTERS = string.printable[:95]  # With the first token of a text, tiny_llama's 96.


@pytest.fixture(scope="module")
def original(tiny_llama, tmp_path_factory):
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("eval") / "original")
    vocabulary = {letter: i for i, letter in enumerate(["<s>", *LETTERS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>").save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def packed(original):
    folder = original.parent / "nvfp4"
    assert run("quantize", original, folder, "--format", "nvfp4", "--method", "rtn") == 0
    return folder


@pytest.fixture
def text(tmp_path):
    """A file, and its tokens."""
    ids = torch.randint(1, 96, (8000,))
    (tmp_path / "text").write_text("".join(LETTERS[i - 1] for i in ids))
    return tmp_path / "text", ids


@pytest.fixture
def evaluate(original, capfd):
    def call(model, *options, device="cpu"):
        capfd.readouterr()
        assert (
            run("eval", model, "--against", original, "--json", "--context", 64, "--device", device, *options)
            == 0
        )
        return json.loads(capfd.readouterr().out)

    return call


def dense(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64).requires_grad_(
        False
    )


def predictions(model, ids):
    return torch.cat(
        [model(functional.pad(part, (1, 0))[None]).logits[0, :-1] for part in ids.split(63)]
    ).log_softmax(-1)


def divergence(found, expected):
    return functional.kl_div(found, expected, reduction="batchmean", log_target=True).item()


def test_the_totals(original, packed, text, evaluate, device):
    """The last window is short."""
    report, ids = evaluate(packed, "--text", text[0], "--tokens", 300, device=device), text[1][:300]
    expected, found = (predictions(dense(folder), ids) for folder in (original, converted(packed, "f32")))
    near = 1e-3 if device == "cpu" else 0.05
    assert report["tokens"] == 300
    assert report["kl"] == pytest.approx(divergence(found, expected), rel=near)
    assert 0 < report["kl_standard_error"] < report["kl"] / 4
    assert report["top1_agreement"] == pytest.approx(
        (found.argmax(-1) == expected.argmax(-1)).double().mean().item(), abs=near
    )
    assert report["perplexity"] == pytest.approx(functional.nll_loss(found, ids).exp().item(), rel=near)
    assert report["original_perplexity"] == pytest.approx(
        functional.nll_loss(expected, ids).exp().item(), rel=near
    )


def test_a_layers_estimate_is_near_the_cost_of_rounding_it_alone(original, packed, text, evaluate):
    layers = evaluate(packed, "--text", text[0])["layers"]
    model, rounded, ids = dense(original), nybble.from_pretrained(packed), text[1][:500]
    expected = predictions(model, ids)
    assert len(layers) == 14
    for layer in layers:
        weight = model.get_submodule(layer["name"]).weight
        kept, weight.data = weight.data, rounded.get_submodule(layer["name"]).dequantize().double()
        assert layer["kl"] == pytest.approx(divergence(predictions(model, ids), expected), rel=0.35), layer
        assert 0.07 < layer["relative_error"] < 0.12
        weight.data = kept


def test_experts_count_as_one_layer(original, text, tmp_path, capfd):
    shutil.copytree(original, source := tmp_path / "mixture", ignore=shutil.ignore_patterns("model*"))
    model_of("Mixtral", hidden_size=64, intermediate_size=64, num_local_experts=4).save_pretrained(source)
    assert run("quantize", source, tmp_path / "fp4", "--format", "nvfp4", "--ignore", "*self_attn*") == 0
    capfd.readouterr()
    assert (
        run(
            "eval",
            tmp_path / "fp4",
            "--against",
            source,
            "--json",
            "--context",
            32,
            "--tokens",
            2000,
            "--text",
            text[0],
        )
        == 0
    )
    report = json.loads(capfd.readouterr().out)
    (layer,) = report["layers"]
    assert layer["name"] == "model.layers.0.mlp.experts"
    assert layer["kl"] == pytest.approx(report["kl"], rel=0.35)


def test_smoothing_is_no_error(original, text, evaluate, tmp_path):
    """Scales move between a norm and its layers, and between up and down."""
    tensors, mlp = tensors_of(original), "model.layers.1.mlp"
    outer, inner = 2.0 ** torch.randint(2, (256,)), 2.0 ** torch.randint(2, (384,))
    tensors["model.layers.1.post_attention_layernorm.weight"] /= outer
    tensors[f"{mlp}.gate_proj.weight"] *= outer
    tensors[f"{mlp}.up_proj.weight"] *= outer / inner[:, None]
    tensors[f"{mlp}.down_proj.weight"] *= inner
    smoothed = write_checkpoint(
        tmp_path / "smoothed", tensors, json.loads((original / "config.json").read_text())
    )
    assert evaluate(smoothed, "--text", text[0], "--tokens", 200)["kl"] < 1e-8
    report = evaluate(quantized(smoothed, tmp_path, "nvfp4"), "--text", text[0], "--tokens", 4000)
    assert all(0.07 < layer["relative_error"] < 0.15 for layer in report["layers"])
    assert sum(layer["kl"] for layer in report["layers"]) == pytest.approx(report["kl"], rel=0.2)


@pytest.mark.parametrize("windows", [1, 4, 16])
def test_the_estimates_add_up_however_few_the_windows(packed, text, evaluate, windows):
    report = evaluate(packed, "--text", text[0], "--tokens", 64 * windows, "--context", 64)
    assert sum(layer["kl"] for layer in report["layers"]) == pytest.approx(report["kl"], rel=0.3)


def test_sampled_text_repeats_and_leaves_the_seed(packed, evaluate):
    state = torch.get_rng_state()
    first = evaluate(packed, "--tokens", 128, "--no-layers")
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(5)
    assert evaluate(packed, "--tokens", 128, "--no-layers") == first
    assert (first["tokens"], first["layers"]) == (126, [])
    assert first["original_perplexity"] < 96 / 1.2  # A model is less surprised by its own text than by noise.
    assert (
        evaluate(packed, "--tokens", 128, "--no-layers", "--activations", "nvfp4")["kl"] > 1.3 * first["kl"]
    )


def test_the_printed_report_and_the_plot(original, packed, text, tmp_path, capfd):
    options = "--text", text[0], "--tokens", 100, "--plot", tmp_path / "layers.svg", "--device", "cpu"
    assert run("eval", packed, "--against", original, *options) == 0
    out, err = capfd.readouterr()
    roles = out[out.index("By role") : out.index("By block")].strip().splitlines()[1:]
    assert roles[-1].split()[0] == "model.layers.*.mlp.down_proj"
    assert sum(float(line.split()[1].rstrip("%")) for line in roles) == pytest.approx(100, abs=0.4)
    assert "warning" not in err
    assert ElementTree.parse(tmp_path / "layers.svg").getroot().tag.endswith("svg")
    assert "mlp.down_proj" in (tmp_path / "layers.svg").read_text()


def test_bad_input(original, packed, text, tmp_path, capfd):
    def says(status, message, model, *options):
        assert (
            run("eval", model, "--against", original, "--device", "cpu", "--tokens", 20, *options) == status
        )
        assert message in capfd.readouterr().err

    (tmp_path / "empty").touch()
    (tmp_path / "binary").write_bytes(b"ab\xff")
    says(1, "expected a text of two tokens or more, found 0", packed, "--text", tmp_path / "empty")
    says(1, "binary: expected UTF-8, found the byte 0xff", packed, "--text", tmp_path / "binary")
    says(1, "nowhere", packed, "--text", tmp_path / "nowhere")
    says(1, "of at most 2048, found 4096", packed, "--context", 4096)
    says(1, "ends in .svg", packed, "--plot", tmp_path / "plot.txt")
    says(2, "not allowed with", packed, "--plot", tmp_path / "plot.svg", "--no-layers")
    says(2, "--activations", packed, "--activations", "int4")

    tensors, config = tensors_of(original), json.loads((original / "config.json").read_text())
    tensors["model.layers.0.mlp.up_proj.weight"].neg_()
    damaged = quantized(write_checkpoint(tmp_path / "damaged", tensors, config), tmp_path, "fp8")
    says(0, "model.layers.0.mlp.up_proj is 200% off", damaged, "--text", text[0])
    tensors["model.norm.weight"][:] = 3e38  # It overflows.
    says(
        1,
        "finite logits from the model",
        write_checkpoint(tmp_path / "nan", tensors, config),
        "--text",
        text[0],
    )
