"""A stand-in for Mage-VL, as remote code."""

import json

import nybble
import pytest
import torch

from remote_code import SIZES, remote_model
from support import add_tokenizer, converted, logits, quantized, relative_error, run, tensors_of

pytestmark = pytest.mark.filterwarnings("error:generating with Transformers")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mage")
    names = "modeling_mage_vl", "MageVLConfig", "MageVLForConditionalGeneration"
    text = SIZES | {"num_hidden_layers": 2}
    remote_model(folder, *names, model_type="mage_vl", text_config=text).save_pretrained(folder)
    (folder / "streammind_gate.safetensors").write_bytes(b"a side model")
    return folder


@pytest.mark.parametrize("format", ["nvfp4", "fp8_tensor"])
def test_its_dialect_has_what_its_runtime_expects_and_loads_by_one_call(source, tmp_path, format):
    folder = quantized(source, tmp_path, format, "mage-vl")
    packed = {name.removesuffix(".qdata") for name in tensors_of(folder, "model*") if name.endswith(".qdata")}
    assert len(packed) == 14
    assert all(name.startswith("model.language_model.layers.") for name in packed)
    assert (folder / "streammind_gate.safetensors").read_bytes() == b"a side model"
    assert "mage_vl_quantization" in json.loads((folder / "config.json").read_text())

    model, plain = (
        nybble.from_pretrained(one, trust_remote_code=True, dtype=torch.float32)
        for one in (folder, converted(folder, "f32"))
    )
    assert sum(isinstance(module, nybble.Linear) for module in model.modules()) == 14
    assert relative_error(logits(model), logits(plain)) < 1e-5
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(
        logits(nybble.from_pretrained(tmp_path / "saved", trust_remote_code=True)), logits(model)
    )


def test_an_image_prompt_runs_on_the_fused_decoder(source, tmp_path, device):
    dtype = torch.float32 if device == "cpu" else torch.float16
    folder = quantized(source, tmp_path, "nvfp4")
    model = nybble.from_pretrained(folder, trust_remote_code=True, dtype=dtype, device_map=device)
    ids = torch.tensor([[3, 95, 95, 95, 7, 8]], device=device)
    answers, cache = [], nybble.Cache()
    for pixels in 9 * torch.randn(2, 3, 64, dtype=dtype, device=device):
        settings = {"pixel_values": pixels, "max_new_tokens": 5, "suppress_tokens": None}
        answers.append(nybble.generate(model, ids, cache=cache, **settings))
        assert torch.equal(answers[-1], model.generate(ids, **settings))
    assert not torch.equal(*answers)
    assert cache.reused == 1  # The second image has the tokens of the first.


def test_its_code_runs_only_when_it_is_trusted(source, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: "y")  # Transformers would ask.
    folder, mark = quantized(source, tmp_path, "nvfp4"), tmp_path / "ran"
    code = folder / "modeling_mage_vl.py"
    code.write_text(f"{code.read_text()}\nopen({str(mark)!r}, 'w').close()\n")
    with pytest.raises(nybble.Error, match="only with --trust-remote-code or trust_remote_code=True"):
        nybble.from_pretrained(folder)
    calibrate = ["quantize", folder, tmp_path / "out", "--format", "mxfp4", "--method", "calibrated"]
    commands = (
        ["generate", folder, "Hello", "--max-new-tokens", 2],
        ["eval", folder, "--against", source, "--tokens", 16, "--context", 8],
        [*calibrate, "--tokens", 64, "--context", 16],
    )
    for command in (*commands, ["chat", folder]):
        assert run(*command, "--device", "cpu") == 1
        assert "only with --trust-remote-code" in capfd.readouterr().err
    assert run("quantize", folder, tmp_path / "unchecked", "--format", "fp8") == 0
    assert not mark.exists()
    for command in commands:
        assert run(*command, "--device", "cpu", "--trust-remote-code") == 0
    assert mark.exists()


def test_a_tokenizer_of_its_own_needs_trust_too(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    folder, mark = add_tokenizer(quantized(tiny_llama, tmp_path, "fp8")), tmp_path / "ran"
    (folder / "tok.py").write_text(
        f"import transformers\nopen({str(mark)!r}, 'w').close()\n"
        "class Own(transformers.PreTrainedTokenizerFast): pass\n"
    )
    fields = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "tok.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(fields))
    run("generate", folder, "Hello", "--max-new-tokens", 1)
    assert not mark.exists()
    assert run("generate", folder, "Hello", "--max-new-tokens", 1, "--trust-remote-code") == 0
    assert mark.exists()
