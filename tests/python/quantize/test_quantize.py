import nybble
import pytest
import torch
import transformers
from torch import nn

from support import relative_error


def test_replaces_what_it_can_and_reports_the_rest():
    shared = nn.Linear(64, 64)
    model = nn.ModuleDict(
        {
            "first": shared,
            "again": shared,
            "odd": nn.Linear(40, 8),
            "hooked": nn.Linear(64, 8),
            "kept": nn.Linear(64, 8),
            "embedding": nn.Embedding(10, 64),
            "head": nn.Linear(64, 10),
        }
    )
    model.head.weight = model.embedding.weight
    model.hooked.register_forward_hook(lambda *_: None)
    report = nybble.quantize_(model, "nvfp4", ignore=["kep*"])
    assert isinstance(model.first, nybble.Linear)
    assert model.again is model.first
    assert [(layer.name, layer.bytes_before) for layer in report.layers] == [("first", 64 * 64 * 4)]
    assert sorted(report.skipped) == ["head", "hooked", "kept", "odd"]
    assert "not quantised: odd (its width is not a multiple of 16)" in str(report)


def test_a_bad_weight_changes_nothing():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    model[1].weight.data[3, 4] = torch.inf
    with pytest.raises(nybble.Error, match=r"1.weight: .* at \[3, 4\]"):
        nybble.quantize_(model)
    with pytest.raises(nybble.Error, match="matches the pattern 'typo'"):
        nybble.quantize_(model, ignore=["typo"])
    with pytest.raises(nybble.Error, match="found none"):
        nybble.quantize_(nn.ReLU())
    assert type(model[0]) is nn.Linear


def test_a_module_that_reads_its_childrens_weights():
    model, x = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval(), torch.randn(2, 5, 64)
    with torch.no_grad():
        before = model(x)
        assert [layer.name for layer in nybble.quantize_(model, "fp8").layers] == ["linear1", "linear2"]
        assert 0 < relative_error(model(x), before) < 0.03


def test_a_transformers_model(tiny_llama, device, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama).to(device)
    tokens = torch.randint(96, (2, 9), device=device)
    with torch.no_grad():
        before = model(tokens).logits
        report = nybble.quantize_(model, "mxfp8")
        assert relative_error(model(tokens).logits, before) < 0.1
    assert (len(report.layers), list(report.skipped)) == (14, ["lm_head"])
    model.save_pretrained(tmp_path)
    with torch.no_grad():
        assert torch.equal(
            nybble.from_pretrained(tmp_path, device_map=device)(tokens).logits, model(tokens).logits
        )
