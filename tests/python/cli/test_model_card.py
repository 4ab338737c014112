"""The README.md of a new checkpoint."""

import shutil

import nybble
import pytest
from huggingface_hub import ModelCard

from support import converted, run

ORIGINAL = """\ufeff---
# A comment.
license: apache-2.0
language:
- en
- fr
base_model:
- org/older
extra_gated_prompt: >
  Agree: first.
datasets:
- /home/someone/data.jsonl
model-index:
- name: scores of the original
  results: []
---
It has 16 bits.
"""


@pytest.fixture
def cached(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "models--org--my--model/snapshots/0123abcd")
    (folder / "README.md").write_text(ORIGINAL, encoding="utf-8", newline="\r\n")
    return folder


def test_it_says_what_the_checkpoint_is_and_names_no_path(cached, tmp_path):
    (policy := tmp_path / "my rules.json").write_text(
        '{"rules": [{"modules": "*.mlp.*", "format": "fp8"}, {}]}'
    )
    out = tmp_path / "out"
    assert (
        run(
            "quantize",
            cached,
            f"{out}/",
            f"--policy={policy}",
            "--ignore",
            "*.o_proj",
            "--report",
            tmp_path / "r.json",
        )
        == 0
    )
    nybble.from_pretrained(out).save_pretrained(tmp_path / "saved")
    for folder in out, converted(out, "modelopt"), tmp_path / "saved":
        card = ModelCard.load(folder / "README.md")
        assert card.data.to_dict() == {
            "license": "apache-2.0",
            "language": ["en", "fr"],
            "extra_gated_prompt": "Agree: first.\n",
            "base_model": "org/my--model",
            "base_model_relation": "quantized",
        }
        assert tmp_path.name not in str(card)
        for words in (
            "nvfp4 weights, 16-bit activations: 6 layers",
            "layers.1.self_attn.o_proj",
            "loads in: nybble",
        ):
            assert words in card.text
    command = (
        "nybble quantize org/my--model out '--policy=my rules.json' --ignore '*.o_proj' --report r.json\n"
    )
    assert command in (out / "README.md").read_text()
    assert "16 bits" not in (out / "README.md").read_text()


def test_a_card_that_is_the_users_is_never_replaced(tiny_llama, tmp_path, capfd):
    def card_after(format):
        assert run("quantize", tiny_llama, tmp_path, "--format", format, "--overwrite") == 0
        return (tmp_path / "README.md").read_text()

    assert "base_model" not in card_after("nvfp4")
    card = card_after("mxfp4")
    assert "mxfp4" in card
    for own in card.replace("A quantised", "My"), card + "More.", "":
        (tmp_path / "README.md").write_text(own)
        assert card_after("fp8") == own
        assert "README.md there is yours" in capfd.readouterr().err
