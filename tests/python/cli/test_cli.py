import json
import os
import signal
import subprocess
import sys

import nybble
import pytest
import torch
import transformers
from nybble._cli.speaker import _Streamer

from support import quantized, run, tensors_of, write_checkpoint


def test_inspect(tiny_llama, tmp_path, capfd):
    folder = quantized(tiny_llama, tmp_path, "mxfp4")
    assert "14 layers in mxfp4" in capfd.readouterr().out
    assert run("inspect", folder, "--json") == 0
    report = json.loads(capfd.readouterr().out)
    assert (report["dialect"], report["quantized"]["bits_per_weight"]) == ("compressed-tensors", 4.25)
    group = next(group for group in report["groups"] if group["name"] == "model.layers.*.mlp.up_proj")
    assert (group["format"], group["count"], group["parameters"]) == ("mxfp4", 2, 2 * 384 * 256)


@pytest.mark.parametrize(
    ("pattern", "listed"),
    [
        ("*.layers.0.*", ": model.layers.0.mlp.down_proj, "),
        ("*.mlp.*", ": 2 of model.layers.*.mlp.down_proj, "),
    ],
)
def test_a_pattern_is_not_listed_for_a_single_layer(pattern, listed, tiny_llama, tmp_path, capfd):
    assert run("quantize", tiny_llama, tmp_path / "out", "--format", "fp8", "--ignore", pattern) == 0
    assert listed in capfd.readouterr().err


def test_inspect_gives_the_memory_and_what_is_suspicious(tiny_llama, tmp_path, capfd):
    folder, up = quantized(tiny_llama, tmp_path, "nvfp4", "modelopt"), "model.layers.0.mlp.up_proj"

    def report():
        capfd.readouterr()
        assert run("inspect", folder, "--json") == 0
        return json.loads(capfd.readouterr().out)

    footprint = nybble.from_pretrained(folder).get_memory_footprint()
    assert report()["memory_bytes"] == pytest.approx(footprint, rel=1e-3)
    assert (report()["warnings"], report()["cannot_run"]) == ([], [])
    before = report()["memory_bytes"]
    changes = {f"{up}.input_scale": torch.tensor(0.0), f"{up}.pre_quant_scale": torch.ones(256)}
    write_checkpoint(folder, tensors_of(folder) | changes)
    assert report()["warnings"] == [f"an input scale that is zero, subnormal or not finite: {up}"]
    scaled = nybble.from_pretrained(folder).get_memory_footprint() - footprint
    assert report()["memory_bytes"] - before == scaled > 0
    stack = "block.0.mlp.mlp2_weight"
    codes, scales = torch.zeros(2, 8, 1, 16, dtype=torch.uint8), torch.ones(2, 8, 1, dtype=torch.uint8)
    config = {"quantization_config": {"quant_method": "mxfp4"}}
    folder = write_checkpoint(
        tmp_path / "experts", {f"{stack}_blocks": codes, f"{stack}_scales": scales}, config
    )
    assert report()["cannot_run"] == ["a stack of experts that is none of gate, up and down"]


def test_work_on_files_does_not_import_torch(tiny_llama):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "nybble", "inspect", tiny_llama],
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stdout.splitlines()[0]) == (0, "dialect: plain")
    assert "nybble._core" in result.stderr
    assert "torch" not in [line.rpartition("|")[2].strip() for line in result.stderr.splitlines()]


def test_errors_are_one_line_on_stderr(tmp_path, capfd):
    assert run("generate", tmp_path / "nowhere", "Hello", "--device", "cpu") == 1
    out, err = capfd.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert "nowhere: expected a folder or a safetensors file" in err


def test_bench(capfd):
    assert run("bench", "--json", "--device", "cpu", "--formats", "mxfp4", "--tokens", "1") == 0
    (result,) = json.loads(capfd.readouterr().out)["results"]
    assert (result["layer"], result["subject"], result["tokens"]) == ("4B", "mxfp4", 1)
    assert result["sum_us"] == pytest.approx(sum(result["alone_us"]))
    assert result["bytes"] == pytest.approx(100_925_440 * 4.25 / 8, rel=0.01)


@pytest.mark.network
def test_generate_names_its_kernels(encoder, tmp_path, device, capfd):
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=None, **sizes)
    for part in (tokenizer, transformers.LlamaForCausalLM(config)):
        part.save_pretrained(tmp_path / "random")
    folder = quantized(tmp_path / "random", tmp_path, "nvfp4")
    assert run("generate", folder, "hello world", "--max-new-tokens", "3", "--device", device) == 0
    err = capfd.readouterr().err
    assert "4 tokens in, 3 out" in err
    assert ("kernels: cpu_" if device == "cpu" else "kernels: decode_sm") in err


@pytest.mark.network
def test_a_real_model_answers(language_model, tmp_path, capfd):
    folder = quantized(language_model, tmp_path, "nvfp4")
    assert run("generate", folder, "What is the capital of France?", "--max-new-tokens", "16") == 0
    out, err = capfd.readouterr()
    assert "Paris" in out
    assert "210 packed layers" in err
    assert "tokens/s" in err


def test_names_and_answers_reach_the_terminal_as_text(tmp_path, capfd):
    name = "a\x1b[31m\nok: fine"
    source = write_checkpoint(tmp_path / "in", {f"{name}.weight": torch.full((8, 32), torch.nan)})
    (tmp_path / "rules.json").write_text('{"rules": [{"modules": "*", "format": "nvfp4", "clip": 0.9}]}')
    assert run("inspect", source) == 0
    assert (
        run("quantize", source, tmp_path / "out", "--policy", tmp_path / "rules.json", "--device", "cpu") == 1
    )
    assert run("generate", tmp_path / name, "Hello", "--device", "cpu") == 1
    assert run("eval", name, "--device", name) == 2
    _Streamer(None).on_finalized_text("red\x1b[31m\tand\nmore")
    text = "".join(capfd.readouterr())
    assert "\x1b" not in text
    assert "\nok: fine" not in text
    assert "\tand\nmore" in text


def test_a_closed_stderr_does_not_end_the_job(tiny_llama, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "nybble", "quantize", tiny_llama, tmp_path / "out", "--format", "nvfp4"]
    assert subprocess.call(command, stderr=writer) == 0
    os.close(writer)
    assert run("verify", tmp_path / "out") == 0


def test_a_signal_while_a_model_loads_leaves_no_folder(tiny_llama, tmp_path):
    program = f"""
import signal
from nybble._hf.folder import staged
with staged({str(tiny_llama)!r}):
    signal.raise_signal(signal.SIGTERM)
"""
    assert (
        subprocess.call([sys.executable, "-c", program], env=os.environ | {"TMPDIR": str(tmp_path)})
        == -signal.SIGTERM
    )
    assert not list(tmp_path.glob("nybble-*"))
