"""`nybble quantize --method calibrated` holds one block at a time, and goes on after a kill."""

import os
import re
import weakref

import nybble
import pytest
import torch
from nybble._base import terminal
from nybble._files.source import Expanded
from nybble._quantize.calibration import Calibration
from nybble._quantize.journal import Journal

import architectures
from support import add_tokenizer, converted, model_of, quantized, run, tensors_of

STORY = "It was a dark and stormy night; the rain fell in torrents. " * 4


class Killed(BaseException):
    pass


@pytest.fixture
def calibrate(tmp_path):
    (text := tmp_path / "story.txt").write_text(STORY)

    def command(source, name, *options, device="cpu"):
        options = options or ("--format", "nvfp4", "--text", text)
        return run(
            "quantize", source, tmp_path / name, "--method", "calibrated", "--device", device, *options
        )

    return command


def deep_llama(folder, depth=4):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": depth}
    model_of("Llama", **sizes, attention_bias=True).save_pretrained(add_tokenizer(folder))
    return folder


def files_in(folder):
    """Without the card, which names the destination."""
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name != "README.md"}


def killed_after(blocks, monkeypatch, command):
    keep, kept = Journal.keep, []

    def keep_and_die(*arguments):
        kept.append(keep(*arguments))
        if len(kept) == blocks:
            raise Killed

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "keep", keep_and_die)
        with pytest.raises(Killed):
            command()


@pytest.fixture
def rounded(monkeypatch):
    """The indices of the blocks that are calibrated."""
    blocks, stock = [], Calibration._round_block

    def record(self, block, *rest):
        blocks.append(int(block.name.rpartition(".")[2]))
        return stock(self, block, *rest)

    monkeypatch.setattr(Calibration, "_round_block", record)
    return blocks


@pytest.mark.parametrize("case", ["sampled", "options", "gpt_oss", "nemotron_h", "gpt2"])
def test_a_killed_run_goes_on_to_the_same_bytes(
    case, device, calibrate, rounded, tmp_path, monkeypatch, capfd
):
    options = ()
    if case in architectures.MODELS:
        source = add_tokenizer(architectures.save(case, tmp_path / "plain"))
    else:
        source, options = (
            deep_llama(tmp_path / "plain"),
            ("--tokens", 100, "--activations", "nvfp4", "--format", "nvfp4"),
        )
    if case == "options":
        (policy := tmp_path / "rules.json").write_text('{"rules": [{"hadamard": 32, "low_rank": 2}]}')
        options += ("--policy", policy)
    assert calibrate(source, "whole", *options, device=device) == 0
    all_blocks = list(rounded)
    killed_after(1, monkeypatch, lambda: calibrate(source, "out", *options, device=device))
    rounded.clear(), capfd.readouterr()
    assert calibrate(source, "out", *options, device=device) == 0
    assert rounded == all_blocks[1:] != []
    assert "sampling" not in capfd.readouterr().err
    assert files_in(tmp_path / "out") == files_in(tmp_path / "whole")


@pytest.mark.parametrize("change", ["weights", "text", "format", "damage"])
def test_only_a_runs_own_whole_blocks_are_taken(change, calibrate, rounded, tmp_path, monkeypatch):
    source, options = deep_llama(tmp_path / "plain"), ()
    killed_after(2, monkeypatch, lambda: calibrate(source, "out"))
    if change == "weights":
        deep_llama(source)
    elif change == "text":
        (tmp_path / "story.txt").write_text(STORY.replace("dark", "park"))
    elif change == "format":
        options = "--format", "mxfp4", "--text", tmp_path / "story.txt"
    else:
        with next((tmp_path / "out").glob(".nybble-progress/*/*.0/*.safetensors")).open("r+b") as file:
            file.seek(-99, os.SEEK_END)
            file.write(b"damage")
    rounded.clear()
    assert calibrate(source, "out", *options) == 0
    assert rounded == ([0, 2, 3] if change == "damage" else [0, 1, 2, 3])
    assert calibrate(source, "whole", *options) == 0
    assert files_in(tmp_path / "out") == files_in(tmp_path / "whole")


@pytest.mark.parametrize("format", [None, "fp8_block"])
def test_the_weights_of_one_block_are_in_memory_at_a_time(format, calibrate, tmp_path, monkeypatch):
    source = deep_llama(tmp_path / "plain", depth=6)
    source = quantized(source, tmp_path, format) if format else source
    alive, counts, read, rebuild = weakref.WeakSet(), [], Expanded.read, nybble.Linear.from_weight

    def watched(made, memory):
        alive.add(memory.untyped_storage())
        counts.append(len(alive))
        return made

    with monkeypatch.context() as patch:
        patch.setattr(Expanded, "read", lambda self: watched(tensor := read(self), tensor))
        patch.setattr(
            nybble.Linear, "from_weight", lambda *given: watched(layer := rebuild(*given), layer.packed.data)
        )
        assert calibrate(source, "out") == 0
    assert len(counts) >= 2 * 6 * 7
    assert max(counts) <= 3 * 7  # A block's plain and packed layers, and the packed ones of the block before.

    model = nybble.from_pretrained(converted(source, "bf16") if format else source)
    nybble.quantize_(model, method="calibrated", calibration=STORY)
    model.save_pretrained(tmp_path / "saved")
    found, expected = tensors_of(tmp_path / "out"), tensors_of(tmp_path / "saved")
    assert [
        key for key, value in expected.items() if not torch.equal(found[key].float(), value.float())
    ] == []


@pytest.mark.parametrize(
    "name", ["qwen3_moe", "mixtral", "llama4_text", "granitemoe", "gemma3", "qwen3_5_moe"]
)
def test_experts_and_towers_stream_as_they_calibrate_in_memory(name, calibrate, tmp_path):
    source = add_tokenizer(architectures.save(name, tmp_path / "plain"))
    assert calibrate(source, "out") == 0
    nybble.quantize_(model := nybble.from_pretrained(source), method="calibrated", calibration=STORY)
    assert torch.equal(
        architectures.logits_of(model), architectures.logits_of(nybble.from_pretrained(tmp_path / "out"))
    )


def test_without_room_to_sample_it_asks_for_a_text(calibrate, tmp_path, monkeypatch, capfd):
    source = deep_llama(tmp_path / "plain")
    monkeypatch.setattr("nybble._base.memory._container_limits", lambda: [1 << 20])
    assert calibrate(source, "out", "--format", "nvfp4") == 1
    assert re.search("sampling a text needs the whole model .* --text FILE", capfd.readouterr().err)
    assert not (tmp_path / "out").exists()
    assert calibrate(source, "out") == 0


def test_progress_shows_the_time_left(monkeypatch, capsys):
    clock = iter([*range(20), *range(100, 10_000, 200)])  # The first blocks come from the journal.
    monkeypatch.setattr(terminal.time, "monotonic", lambda: next(clock))
    assert list(terminal.counted(range(60), "blocks")) == list(range(60))
    assert "blocks: 41 of 60, 1 h 7 min left" in capsys.readouterr().err
