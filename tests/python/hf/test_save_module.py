"""`nybble.save`, for modules that are not Transformers'."""

import nybble
import pytest
import torch
from torch import nn

from support import logits, packed_llama, tensors_of


def network():
    model = nn.Sequential(
        nn.Embedding(64, 128), nn.Linear(128, 128), nn.BatchNorm1d(128), nn.Linear(128, 64, False)
    )
    model[3].weight = model[0].weight
    model[2].running_mean.normal_()
    return model.eval()


@pytest.mark.parametrize("dialect", [None, "modelopt", "nybble"])
def test_it_comes_back_whole(tmp_path, format, dialect):
    nybble.quantize_(model := network(), format)
    nybble.save(model, tmp_path, dialect=dialect)
    assert "3.weight" not in tensors_of(tmp_path)
    twin, ids = nybble.load_into(network(), tmp_path), torch.arange(64)
    assert isinstance(twin[1], nybble.Linear)
    torch.testing.assert_close(twin(ids), model(ids), rtol=1e-5, atol=1e-4)


def test_it_replaces_only_a_checkpoint_and_only_when_asked(tmp_path):
    model = packed_llama()
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(nybble.Error, match="overwrite=True"):
        nybble.save(model, tmp_path)
    nybble.save(model, tmp_path, overwrite=True)
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert torch.equal(logits(nybble.from_pretrained(tmp_path)), logits(model))


def test_what_cannot_be_saved_is_named(tmp_path):
    nybble.quantize_(hollow := network())
    hollow[2].to("meta")
    for model, message in (
        (network(), "found none in a Sequential"),
        (hollow[1], "found one alone"),
        (hollow, "2.weight: expected a tensor with values"),
    ):
        with pytest.raises(nybble.Error, match=message):
            nybble.save(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())
