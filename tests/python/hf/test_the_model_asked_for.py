"""`from_pretrained` reads the files that Transformers would, and honours or refuses each argument."""

import codecs
import math

import nybble
import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

from support import add_tokenizer, llama, logits, model_of, packed_llama, run, tensors_of


@pytest.fixture
def saved(tmp_path):
    (model := packed_llama()).save_pretrained(tmp_path)
    return logits(model)


def test_a_subfolder(saved, tmp_path):
    (second := packed_llama()).save_pretrained(tmp_path / "second")
    loaded = nybble.from_pretrained(tmp_path, subfolder="second")
    assert torch.equal(logits(loaded), logits(second))
    assert loaded.name_or_path == loaded.config.name_or_path == str(tmp_path / "second")
    assert torch.equal(logits(nybble.load_into(llama(), tmp_path, subfolder="second")), logits(second))


def test_one_file_wins_over_a_stale_index(tmp_path):
    llama().save_pretrained(tmp_path, max_shard_size="200KB")
    save_file(llama().state_dict(), tmp_path / "model.safetensors", {"format": "pt"})
    expected = logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert torch.equal(logits(nybble.from_pretrained(tmp_path)), expected)


def test_every_json_file_may_have_a_bom(tmp_path, capfd):
    model = packed_llama()
    model.generation_config.eos_token_id = 7
    model.save_pretrained(add_tokenizer(tmp_path), max_shard_size="100KB")
    for file in tmp_path.glob("*.json"):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes())
    loaded = nybble.from_pretrained(tmp_path)
    assert loaded.generation_config.eos_token_id == 7
    assert torch.equal(logits(loaded), logits(model))
    assert run("generate", tmp_path, "Hello", "--max-new-tokens", 2, "--device", "cpu") == 0
    assert "5 tokens in" in capfd.readouterr().err


def test_the_command_takes_one_file(saved, tmp_path):
    assert (
        run(
            "generate",
            add_tokenizer(tmp_path) / "model.safetensors",
            "Hello",
            "--max-new-tokens",
            1,
            "--device",
            "cpu",
        )
        == 0
    )


def test_arguments_that_are_honoured(saved, tmp_path):
    config = transformers.AutoConfig.from_pretrained(tmp_path, rms_norm_eps=0.25)
    model, info = nybble.from_pretrained(
        tmp_path, config=config, use_safetensors=True, output_loading_info=True
    )
    assert model.model.norm.variance_epsilon == 0.25
    assert not any(info.values())
    assert config.quantization_config["quant_method"] == "compressed-tensors"


@pytest.mark.parametrize(
    "argument",
    [
        {"variant": "fp16"},
        {"gguf_file": "a.gguf"},
        {"use_safetensors": False},
        {"tp_plan": "auto"},
        {"revision": "v2"},
    ],
)
def test_arguments_that_are_refused(saved, tmp_path, argument):
    with pytest.raises(nybble.Error, match=next(iter(argument))):
        nybble.from_pretrained(tmp_path, **argument)


def test_an_adapter_beside_the_model_is_loaded(saved, tmp_path):
    adapted = nybble.from_pretrained(tmp_path)
    adapted.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path)
    assert not torch.equal(logits(adapted), saved)
    assert torch.equal(logits(nybble.from_pretrained(tmp_path)), logits(adapted))


def test_nan_in_a_plain_tensor_is_refused_everywhere(saved, tmp_path):
    tensors, model = tensors_of(tmp_path), llama()
    tensors["model.norm.weight"][3] = model.model.norm.weight.data[3] = math.nan
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    for attempt in (
        lambda: nybble.from_pretrained(tmp_path),
        lambda: nybble.load_into(llama(), tmp_path),
        lambda: nybble.quantize_(model),
    ):
        with pytest.raises(nybble.Error, match=r"model\.norm\.weight: .*NaN"):
            attempt()


def test_transformers_gets_no_more_patterns_for_a_deeper_model(tmp_path):
    """It tries each on every key, which made loading superlinear."""
    sizes = set()
    for depth in (1, 12):
        nybble.quantize_(
            model := model_of("Llama", hidden_size=32, intermediate_size=32, num_hidden_layers=depth)
        )
        model.save_pretrained(tmp_path)
        loaded, info = nybble.from_pretrained(tmp_path, output_loading_info=True)
        assert not info["unexpected_keys"]
        sizes.add(len("".join(loaded._keys_to_ignore_on_load_unexpected)))
    assert len(sizes) == 1
