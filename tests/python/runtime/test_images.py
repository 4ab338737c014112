"""Transformers' vision-language models whose language model runs on the fused decoder."""

import nybble
import pytest
import torch
import transformers
from fused_families import HYBRID, telling
from nybble._runtime.families import SEEING
from nybble._runtime.sampling import Sampler

import architectures
from support import relative_error

pytestmark = pytest.mark.filterwarnings("error:generating with Transformers")

IMAGE = 95
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER = SIZES | {"image_size": 16, "patch_size": 8}
WHOLE = {"image_sizes": [[16, 16]]}
GRID = {"image_grid_pinpoints": [[16, 16]]}

# The language model, the config's other fields, the pixels' shape, the image's tokens, and other inputs.
MODELS = {
    "llava": ("llama", {"vision_config": TOWER}, (1, 3, 16, 16), 4, {}),
    "llava_next": ("mistral", {"vision_config": TOWER} | GRID, (1, 2, 3, 16, 16), 10, WHOLE),
    "llava_onevision": ("qwen2", {"vision_config": TOWER} | GRID, (1, 2, 3, 16, 16), 10, WHOLE),
    "mistral3": (
        "mistral",
        {"vision_config": TOWER | {"patch_size": 4, "head_dim": 32}},
        (1, 3, 16, 16),
        4,
        WHOLE,
    ),
    "internvl": ("qwen2", {"vision_config": TOWER}, (1, 3, 16, 16), 1, {}),
    "idefics3": ("llama", {"vision_config": TOWER, "pad_token_id": 0}, (1, 1, 3, 16, 16), 1, {}),
    "smolvlm": ("llama", {"vision_config": TOWER, "pad_token_id": 0}, (1, 1, 3, 16, 16), 1, {}),
}


@pytest.mark.parametrize("kind", MODELS)
def test_its_tokens_are_those_of_transformers(kind, device):
    family, fields, pixels, patches, others = MODELS[kind]
    text = SIZES | {
        "model_type": family,
        "vocab_size": 96,
        "num_key_value_heads": 1,
        "initializer_range": 0.2,
    }
    fields = fields | {"vision_config": dict(fields["vision_config"]), "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(kind, text_config=text, **fields)
    config.image_token_id = IMAGE
    dtype = torch.float32 if device == "cpu" else torch.float16
    model = transformers.AutoModelForImageTextToText.from_config(config).to(device, dtype).eval()
    nybble.quantize_(model)
    inputs = {
        "input_ids": torch.tensor([[3, *[IMAGE] * patches, 7, 8]], device=device),
        "pixel_values": torch.randn(pixels, device=device, dtype=dtype),
    } | {name: torch.tensor(value, device=device) for name, value in others.items()}
    settings = {"max_new_tokens": 8, "eos_token_id": None}
    assert torch.equal(nybble.generate(model, **inputs, **settings), model.generate(**inputs, **settings))


def qwen(kind):
    """An image of 2 x 3 tokens, whose positions have three axes."""
    text = (
        architectures.MODELS[kind][1]["text_config"]
        | HYBRID
        | {"rope_parameters": None}
        | architectures.MROPE
    )
    model = architectures.build(kind, text_config=text | {"head_dim": 64}, image_token_id=IMAGE)
    return (
        model,
        6,
        {"pixel_values": torch.randn(2 * 24, 96), "image_grid_thw": torch.tensor([[1, 4, 6]] * 2)},
    )


def gemma3(kind):
    model = architectures.build(
        kind, text_config=architectures.GEMMA | {"sliding_window": 5}, image_token_index=IMAGE
    )
    return model, 4, {"pixel_values": torch.randn(2, 3, 16, 16)}


def gemma4(kind):
    text = architectures.GEMMA4 | {"sliding_window": 5, "use_bidirectional_attention": "vision"}
    text |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": architectures.VOCABULARY}
    places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(2, -1, -1)
    model = architectures.build(kind, text_config=text, image_token_id=IMAGE)
    return model, 4, {"pixel_values": torch.rand(2, 36, 48), "image_position_ids": places}


NOT_AS_TEXT = {"gemma3": gemma3, "gemma4": gemma4, "qwen3_5": qwen, "qwen3_5_moe": qwen}


def test_no_model_is_left_out():
    assert {*MODELS, *NOT_AS_TEXT, "mage_vl"} == set(SEEING)


@pytest.mark.parametrize("kind", NOT_AS_TEXT)
@torch.no_grad()
def test_images_with_masks_or_positions_of_their_own(kind, device, monkeypatch):
    """Each step's logits are compared, since a tiny model's tokens hardly depend on its image."""
    model, patches, inputs = NOT_AS_TEXT[kind](kind)
    dtype = torch.float32 if device == "cpu" else torch.float16
    nybble.quantize_(telling(model).to(device, dtype))
    ids = torch.tensor([[3, 4, 5, 6, *[IMAGE] * patches, 7, 8], [0, 0, 0, 9, *[IMAGE] * patches, 7, 8]])
    types = "token_type_ids" if kind == "gemma3" else "mm_token_type_ids"
    inputs |= {"input_ids": ids, "attention_mask": (ids != 0).long(), types: (ids == IMAGE).long()}
    inputs = {
        name: value.to(device, dtype if value.is_floating_point() else None) for name, value in inputs.items()
    }
    settings = {"max_new_tokens": 3, "eos_token_id": None}
    expected = model.generate(**inputs, **settings, output_logits=True, return_dict_in_generate=True)

    found, choose = [], Sampler.choose
    monkeypatch.setattr(Sampler, "choose", lambda own, logits: choose(own, found.append(logits) or logits))
    monkeypatch.setattr("nybble._runtime.chunks.CALL_TOKENS", 6)  # It would end inside the first image.
    assert torch.equal(nybble.generate(model, **inputs, **settings), expected.sequences)
    steps = (0, 1, 2) if device == "cpu" else (0, -1)  # A graph leaves its last logits.
    assert all(
        relative_error(found[i], expected.logits[i]) < (1e-4 if device == "cpu" else 0.02) for i in steps
    )
