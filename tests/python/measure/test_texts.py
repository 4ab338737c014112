"""Texts for calibration and `eval`."""

import nybble
import pytest
import torch
import transformers
from nybble._measure import texts

from support import add_tokenizer, llama, logits

STORY = "It was a dark and stormy night. " * 20


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    llama().save_pretrained(folder := add_tokenizer(tmp_path_factory.mktemp("model")))
    return folder


def test_calibration_takes_a_path_as_it_takes_the_text(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my book.txt").write_text(STORY, encoding="utf-8-sig")
    results = []
    for given in (STORY, "my book.txt", tmp_path / "my book.txt"):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert (
            f"only {len(STORY)} tokens"
            in nybble.quantize_(model, method="calibrated", calibration=given).notes[0]
        )
        results.append(logits(model))
    assert all(torch.equal(found, results[0]) for found in results)
    with pytest.raises(nybble.Error, match=r"bok\.txt: cannot read it"):
        nybble.quantize_(
            transformers.AutoModelForCausalLM.from_pretrained(folder),
            method="calibrated",
            calibration="bok.txt",
        )


def test_only_the_start_of_a_long_file_is_tokenised(folder, tmp_path, monkeypatch):
    tokenizer, lengths = transformers.AutoTokenizer.from_pretrained(folder), []

    def counting(text, **options):
        lengths.append(len(text))
        return tokenizer(text, **options)

    text = "é" * 3000 + STORY * 2000  # It starts with letters that give no token.
    (tmp_path / "long.txt").write_text(text, encoding="utf-8")
    monkeypatch.setattr(texts, "tokenizer_of", lambda _: counting)
    windows = texts.from_file(tmp_path / "long.txt", None, texts.Amount(100, 40))
    assert torch.cat(windows).tolist() == tokenizer(text[:4000]).input_ids[:100]
    assert sum(lengths) < 20_000
