"""Layers and experts cut for tensor parallelism, without vLLM."""

import re
from pathlib import Path

import nybble
import pytest
import torch
from nybble._files.shards import Shard
from nybble._files.source import Source
from nybble._files.stored_experts import StoredExperts

from support import gpt_oss, model_of, quantized, relative_error, write_checkpoint


def opened(folder):
    return Source(str(folder))


def stored_layer(folder, format, rows, cols, **extras):
    """Returns the checkpoint, and its one layer as a whole."""
    plain = {"fc.weight": torch.randn(rows, cols) * torch.randn(cols).exp(), "fc.bias": torch.randn(rows)}
    source = opened(quantized(write_checkpoint(folder / "plain", plain), folder, format))
    whole = nybble.load_into(torch.nn.ModuleDict({"fc": torch.nn.Linear(cols, rows)}), source.path).fc
    if extras:
        whole.load_state_dict(
            whole.state_dict() | {f"weight_{name}": value for name, value in extras.items()}
        )
        rest = write_checkpoint(folder / "rest", {"fc.bias": whole.bias.data})
        nybble._core.save(
            str(rest), [whole.as_stored("fc")], {}, "{}", str(folder / "out"), 1 << 30, "nybble"
        )
        source = opened(folder / "out")
    return source, whole


def check_splits(source, whole, ranks, device):
    dtype, allowed = (torch.float32, 1e-5) if device == "cpu" else (torch.bfloat16, 8e-3)
    (layer,), rows, cols = source.layers, whole.out_features, whole.in_features
    x = torch.randn(3, cols).to(dtype)
    expected, x, device = whole(x.float()), x.to(device), torch.device(device)

    total = 0
    for rank in range(ranks):
        mine = range(rank * cols // ranks, (rank + 1) * cols // ranks)
        shard = Shard.read(source, [(layer, torch.arange(rows))], mine, dtype, device)
        assert shard.layers[0].in_features < len(mine) + 256
        total = total + shard(x[:, mine.start : mine.stop], with_bias=rank == 0).float()
    assert relative_error(total, expected) < allowed

    for wanted in (*torch.arange(rows).chunk(ranks), torch.randperm(rows)[:20]):
        shard = Shard.read(source, [(layer, wanted)], range(cols), dtype, device)
        assert relative_error(shard(x), expected[:, wanted]) < allowed


def test_cuts_inside_a_block_of_scales(format, device, tmp_path):
    check_splits(*stored_layer(tmp_path, format, 200, 1856), 8, device)


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_rotation_tables_are_cut_with_the_columns(ranks, device, tmp_path):
    extras = {
        "channel_scales": torch.rand(512) + 0.5,
        "rotation_pairs": torch.rand(3, 4, 128).argsort().flatten(1).short(),
        "rotation_angles": torch.randn(3, 256).half(),
    }
    check_splits(*stored_layer(tmp_path, "mxfp4", 48, 512, **extras), ranks, device)


def test_block_transforms_and_corrections_are_cut(device, tmp_path):
    extras = {f"{kind}_down": torch.randn(4, 384) / 4 for kind in ("residual", "low_rank")}
    extras |= {f"{kind}_up": torch.randn(96, 4) for kind in ("residual", "low_rank")}
    extras |= {
        "channel_scales": torch.rand(384) + 0.5,
        "blocks": torch.tensor([[64, 0, 0], [16, 0, 0]]),
        "sparse_indices": torch.tensor([3, 95, 96, 383]),
        "sparse_weight": torch.randn(96, 4) * 4,
    }
    check_splits(*stored_layer(tmp_path, "nvfp4", 96, 384, **extras), 4, device)


@pytest.mark.parametrize("family", ["gpt_oss", "qwen"])
def test_the_shares_of_experts_add_up(family, device, tmp_path):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 96, "num_experts": 3, "num_experts_per_tok": 2}
    model, name = (
        gpt_oss() if family == "gpt_oss" else model_of("Qwen3Moe", **sizes),
        "model.layers.0.mlp.experts",
    )
    for parameter in model.get_submodule(name).parameters():
        parameter.data.normal_(std=0.2)
    model.save_pretrained(tmp_path / "plain")
    source = opened(quantized(tmp_path / "plain", tmp_path, "mxfp4"))
    layers = [layer for layer in source.layers if layer.module.startswith(name)]

    def share(*which):
        return StoredExperts(source, name, layers, model.get_submodule(name)).fill(
            torch.device(device), *which
        )

    call = torch.randn(9, 128).bfloat16(), torch.rand(9, 3).argsort()[:, :2], torch.rand(9, 2)
    total = sum(
        share(experts, rank, 2)(*call).float() for experts in (range(1), range(1, 3)) for rank in (0, 1)
    )
    assert relative_error(total, share()(*call)) < 0.01
    with pytest.raises(nybble.Error, match="a block of 32 channels for each of 4 ranks, found 96"):
        share(None, 0, 4)


def test_a_shard_reads_only_its_own_rows(tmp_path):
    source, _ = stored_layer(tmp_path, "fp8", 8192, 4096)
    source.checkpoint.release_pages()

    def mapped_bytes():
        regions = Path("/proc/self/smaps").read_text().split(str(tmp_path))[1:]
        return sum(int(re.search(r"Rss: +(\d+)", region)[1]) << 10 for region in regions)

    before = mapped_bytes()
    source.layers[0].weight(range(1024, 2048))
    assert 4 << 20 <= mapped_bytes() - before <= 8 << 20  # Of 32 MiB.
