"""Transformers' vision-language models whose language model runs on the fused decoder."""

import nybble
import pytest
import torch
import transformers
from nybble._runtime.families import _SEEING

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


@pytest.mark.parametrize("kind", [kind for kind in _SEEING if kind != "mage_vl"])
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
