import json
import subprocess
import sys
from pathlib import Path

import nybble
import pytest
import torch
import transformers
from torch import nn

from support import (
    converted,
    dense_weights,
    logits,
    quantized,
    relative_error,
    run,
    tensors_of,
    write_checkpoint,
)


class Speech(nn.Module):
    """Our own stand-in, with the names of S2-Pro's modules."""

    def __init__(self):
        super().__init__()
        self.embeddings = nn.Embedding(50, 128)
        self.layers = nn.ModuleList([self._block(), self._block()])
        self.fast_layers = nn.ModuleList([self._block()])
        self.output = nn.Linear(128, 50, bias=False)
        self.output.weight = self.embeddings.weight
        self.register_buffer("steps", torch.arange(3))

    @staticmethod
    def _block():
        projections = nn.ModuleDict({"w1": nn.Linear(128, 256), "w2": nn.Linear(256, 128, bias=False)})
        return nn.ModuleDict({"ffn_norm": nn.RMSNorm(128), "feed_forward": projections})

    def forward(self, tokens):
        x = self.embeddings(tokens)
        for block in [*self.layers, *self.fast_layers]:
            x = x + 4 * block.feed_forward.w2(block.feed_forward.w1(block.ffn_norm(x)).relu())
        return self.output(x)


@pytest.fixture
def artifact(tmp_path):
    state = {key: value for key, value in Speech().state_dict().items() if key != "output.weight"}
    folder = tmp_path / "s2"
    assert (
        run(
            "quantize",
            write_checkpoint(tmp_path / "in", state),
            folder,
            "--format",
            "mxfp8",
            "--dialect",
            "s2-pro",
            "--ignore",
            "fast_*",
        )
        == 0
    )
    return folder


@pytest.mark.parametrize("built_on", ["meta", "cpu"])
def test_fills_any_module(artifact, built_on, device):
    dense = Speech()
    dense.load_state_dict(dense_weights(artifact), strict=False)
    with torch.device(built_on):
        model = Speech().half()
    assert (
        nybble.load_into(model if built_on == "meta" else model.to(device), artifact, device=device) is model
    )
    assert sum(isinstance(module, nybble.Linear) for module in model.modules()) == 4
    assert model.output.weight is model.embeddings.weight
    assert model.steps.tolist() == [0, 1, 2]
    tokens = torch.arange(20)
    assert relative_error(model(tokens.to(device)), dense(tokens)) < 2e-3
    assert torch.equal(
        nybble.load_into(model, converted(artifact, "comfyui"))(tokens.to(device)), model(tokens.to(device))
    )


def test_is_strict_and_changes_nothing_on_an_error(artifact):
    folder = converted(artifact, "compressed-tensors")
    good, w2 = tensors_of(folder), "layers.1.feed_forward.w2"
    cases = {
        f"found nothing for {w2}.weight": {k: v for k, v in good.items() if not k.startswith(w2)},
        "found nothing for layers.0.feed_forward.w1.bias": {
            k: v for k, v in good.items() if "0.feed_forward.w1.b" not in k or "fast" in k
        },
        "w9: expected a Linear of this name": {k.replace(w2, w2[:-1] + "9"): v for k, v in good.items()},
        "found none for extra": good | {"extra": torch.ones(1)},
        f"{w2}.bias: expected a bias in the model's layer": good | {f"{w2}.bias": torch.ones(128)},
        r"steps: expected shape \[3\], found \[1\]": good | {"steps": torch.ones(1).long()},
        "from 256 to 7 features": {k: v[:7] if k.startswith(w2) else v for k, v in good.items()},
        "to which it is tied": good | {"output.weight": torch.ones(50, 128)},
        f"{w2}: expected finite": good | {f"{w2}.weight_scale": torch.full((128, 8), 255, dtype=torch.uint8)},
    }
    model = Speech()
    before = model(torch.arange(5))
    for message, tensors in cases.items():
        with pytest.raises(nybble.Error, match=message):
            nybble.load_into(model, write_checkpoint(folder, tensors))
        assert torch.equal(model(torch.arange(5)), before)


def test_a_transformers_model_on_the_meta_device(tiny_llama, tmp_path):
    folder = quantized(tiny_llama, tmp_path, "nvfp4", "modelopt")
    expected = nybble.from_pretrained(folder)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(tiny_llama)).bfloat16()
    with pytest.warns(UserWarning, match="still on the meta device: model.rotary_emb.inv_freq"):
        nybble.load_into(model, folder)
    model.model.rotary_emb = expected.model.rotary_emb
    assert torch.equal(logits(model), logits(expected))
    model.save_pretrained(tmp_path / "saved")
    assert (tmp_path / "saved/hf_quant_config.json").exists()


def nvfp4_experts(count, rows, cols):
    tensors = {}
    for e in range(count):
        tensors[f"{e}.weight"] = torch.randint(256, (rows, cols // 2), dtype=torch.uint8)
        tensors[f"{e}.weight_scale"] = torch.ones(rows, cols // 16).to(torch.float8_e4m3fn)
        tensors[f"{e}.weight_scale_2"] = torch.tensor(0.01)
    return tensors


MODELOPT = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}


def test_useless_input_scales_become_dynamic_with_one_warning(tmp_path, recwarn):
    scales = {f"{e}.input_scale": torch.tensor(value) for e, value in ((0, 0.004), (2, 0.0), (3, 1e-42))}
    folder = write_checkpoint(tmp_path / "in", nvfp4_experts(4, 16, 64) | scales, MODELOPT)

    def load(mode):
        return nybble.load_into(
            nn.ModuleList(nn.Linear(64, 16, bias=False) for _ in range(4)), folder, activations=mode
        )

    exact = load("auto")
    assert not recwarn.list
    x = torch.randn(2, 64) * 100  # The valid scale clips this at 10.75.
    errors = [
        relative_error(found(x), expected(x))
        for found, expected in zip(load("checkpoint"), exact, strict=True)
    ]
    assert [str(warning.message).rpartition(": ")[2] for warning in recwarn] == ["1, 2, 3"]
    assert errors[0] > 0.5 > 0.15 > max(errors[1:]) > 0


def test_files_that_do_not_state_their_layout(tmp_path):
    folder = write_checkpoint(tmp_path / "in", nvfp4_experts(1, 128, 64))

    def load(**options):
        return nybble.load_into(nn.Sequential(nn.Linear(64, 128, bias=False)), folder, **options)[
            0
        ].dequantize()

    with pytest.raises(nybble.Error, match="dialect="):
        load()
    assert torch.equal(
        load(dialect="comfyui"), load(dialect="modelopt").view(128, 32, 2).flip(2).view(128, 64)
    )
    assert torch.equal(load(dialect="comfyui", nibbles="low"), load(dialect="modelopt"))


PEAK_MEMORY = """
import sys, nybble, torch
def status(key):
    return next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith(key))
def load(count, folder):
    experts = (torch.nn.Linear(2048, 1024, bias=False, device="meta") for _ in range(count))
    return nybble.load_into(torch.nn.ModuleList(experts), folder)
load(1, sys.argv[1])
before = status("VmRSS")
load(128, sys.argv[2])
print(status("VmHWM") - before)
"""


def test_many_experts_take_their_packed_size_and_a_little_more(tmp_path):
    folders = [
        write_checkpoint(tmp_path / str(count), nvfp4_experts(count, 1024, 2048), MODELOPT)
        for count in (1, 128)
    ]
    result = subprocess.run([sys.executable, "-c", PEAK_MEMORY, *folders], capture_output=True, check=True)
    assert json.loads(result.stdout) < 128 * 1024 * 2048 * 4.5 / 8 + 30e6  # Mapped pages count too.


def test_s2_pro_corrections_see_the_input_before_its_transform(tmp_path, device):
    folder = quantized(
        write_checkpoint(tmp_path / "in", {"fc.weight": torch.randn(128, 192)}), tmp_path, "nvfp4", "s2-pro"
    )
    weight = dense_weights(folder)["fc.weight"].double()
    down, up, sparse = (torch.randn(shape).bfloat16() for shape in ((4, 192), (128, 4), (128, 3)))
    indices = torch.tensor([191, 0, 77])
    corrections = {
        "correction_down": down,
        "correction_up": up,
        "sparse_correction_weight": sparse,
        "sparse_correction_indices": indices,
    }
    manifest = {"format": "fish-s2-pro-nybble-nvfp4", "modules": {"fc": {"input_hadamard_block_size": 64}}}
    write_checkpoint(
        folder, tensors_of(folder) | {f"fc.{k}": v for k, v in corrections.items()}, quantization=manifest
    )

    x = torch.randn(5, 192).double()
    hadamard = (
        torch.tensor([[(-1) ** (i & j).bit_count() for j in range(64)] for i in range(64)]).double() / 8
    )
    expected = (
        (x.view(5, 3, 64) @ hadamard).view(5, 192) @ weight.T
        + x @ down.double().T @ up.double().T
        + x[:, indices] @ sparse.double().T
    )
    assert relative_error(x @ dense_weights(folder)["fc.weight"].double().T, expected) < 1e-6
    model = nybble.load_into(nn.ModuleDict({"fc": nn.Linear(192, 128, bias=False, device=device)}), folder)
    assert relative_error(model["fc"](x.to(device, torch.float16)), expected) < 1e-3


def test_format_version_1_still_opens(tmp_path):
    """Written by the first release that had the dialect. These files never change."""
    data = Path(__file__).parents[2] / "data"
    assert run("convert", data / "version-1", tmp_path / "again", "--to", "nybble") == 0
    found, expected = dense_weights(tmp_path / "again"), tensors_of(data / "version-1-values")
    assert found.keys() == expected.keys()
    assert all(relative_error(found[key], expected[key]) < 1e-6 for key in expected)
    old, new = (
        json.loads((folder / "nybble.json").read_text())
        for folder in (data / "version-1", tmp_path / "again")
    )
    assert (new["layers"], new["settings"]) == (old["layers"], old["settings"])
