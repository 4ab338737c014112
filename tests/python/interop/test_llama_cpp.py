"""`nybble gguf`, through llama.cpp's converter, and read back by the `gguf` package."""

import json
import shutil
import sys
from pathlib import Path

import gguf
import pytest
import torch
import transformers
from nybble._base import hub

from support import dense_weights, llama, quantized, run

LLAMA_CPP = Path(sys.prefix, "llama.cpp")  # scripts/make-venv puts it there.
NAMES = {
    "attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj", "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj", "ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}  # fmt: skip


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The converter takes only tokenizers that it knows."""
    folder = tmp_path_factory.mktemp("llama")
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub.resolve("distilbert/distilgpt2"))
    tokenizer.save_pretrained(folder)
    llama(vocab_size=len(tokenizer), tie_word_embeddings=True).save_pretrained(folder)
    return folder


@pytest.mark.network
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_every_weight_arrives_packed_and_marked_as_weight_only(source, tmp_path, format):
    folder, file = quantized(source, tmp_path, format), tmp_path / "model.gguf"
    before = set(tmp_path.iterdir())
    assert run("gguf", folder, file, "--llama-cpp", LLAMA_CPP) == 0
    assert set(tmp_path.iterdir()) == before | {file}
    reader, expected = gguf.GGUFReader(file), dense_weights(folder)
    tensors = {one.name: one for one in reader.tensors}

    def values(name):
        return torch.tensor(gguf.dequantize(tensors[name].data, tensors[name].tensor_type))

    for theirs, ours in NAMES.items():
        assert tensors[f"blk.0.{theirs}.weight"].tensor_type.name == format.upper()
        found, wanted = values(f"blk.0.{theirs}.weight"), expected[f"model.layers.0.{ours}.weight"]
        if theirs in ("attn_q", "attn_k"):  # llama.cpp turns adjacent channels of a head.
            wanted = wanted.view(-1, 2, 32, wanted.shape[1]).transpose(1, 2).flatten(0, 2)
        scale = values(f"blk.0.{theirs}.scale") if format == "nvfp4" else 1
        torch.testing.assert_close(found * scale, wanted, rtol=3e-7 if format == "nvfp4" else 0, atol=0)
    assert torch.equal(values("token_embd.weight"), expected["model.embed_tokens.weight"].float())
    assert set(reader.fields["general.tensor_extra.name"].contents()) == {
        f"blk.0.{one}.weight" for one in NAMES
    }
    assert not any(reader.fields["general.tensor_extra.prec_a4"].contents())
    assert len(reader.fields["tokenizer.ggml.tokens"].contents()) == 50257


def test_refusals_leave_every_file_alone(tiny_llama, tmp_path, capfd):
    folder, file = quantized(tiny_llama, tmp_path, "mxfp4"), tmp_path / "model.gguf"
    (notes := tmp_path / "notes.txt").write_text("mine")
    (rules := tmp_path / "rules.json").write_text('{"rules": [{"format": "mxfp4", "low_rank": 8}]}')
    assert run("quantize", tiny_llama, tmp_path / "corrected", "--policy", rules) == 0
    remote = shutil.copytree(folder, tmp_path / "remote")
    (remote / "tokenizer_config.json").write_text(json.dumps({"auto_map": {"AutoTokenizer": ["a.B", None]}}))
    fp8 = quantized(tiny_llama, tmp_path, "fp8")
    before = set(tmp_path.iterdir())
    for message, *arguments in (
        ("found no convert_hf_to_gguf.py", folder, file, "--llama-cpp", tmp_path),
        ("--overwrite replaces", folder, notes),
        ("only a GGUF file", folder, notes, "--overwrite"),
        ("NVFP4 alone or MXFP4 alone, found fp8", fp8, file),
        ("low_rank_down, which GGUF lacks", tmp_path / "corrected", file),
        ("only with --trust-remote-code", remote, file),
        ("running convert_hf_to_gguf.py failed", folder, file),  # It has no tokenizer.
    ):
        assert run("gguf", "--llama-cpp", LLAMA_CPP, *arguments) == 1
        assert message in capfd.readouterr().err
    assert set(tmp_path.iterdir()) == before
    assert notes.read_text() == "mine"
