"""An FP8 cache, beside Transformers' model with its keys and values rounded on their way in."""

import copy

import nybble
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from support import converted, llama

pytestmark = pytest.mark.filterwarnings("error:generating")

SCALES = torch.tensor([[[0.004, 0.05], [0.5, 0.002]], [[1.0, 30.0], [0.03, 0.03]]])  # [block, k or v, head]


class RoundingCache(transformers.DynamicCache):
    def update(self, keys, values, block, *more, **named):
        keys, values = (
            (own / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
            for own, scale in zip((keys, values), SCALES[block, :, :, None, None], strict=True)
        )
        return super().update(keys, values, block, *more, **named)


@pytest.mark.parametrize("attention", ["ours", "PyTorch's"])
@torch.no_grad()
def test_prompts_drafts_and_steps_attend_to_the_rounded_cache(device, attention, monkeypatch):
    monkeypatch.setattr("nybble._runtime.decoder._is_ours", lambda *_: attention == "ours")
    body, x = (
        llama(num_hidden_layers=2, num_key_value_heads=2).model.half().float(),
        torch.randn(2, 60, 256).half().float(),
    )
    expected = body(inputs_embeds=x, past_key_values=RoundingCache()).last_hidden_state
    rounding = (body(inputs_embeds=x).last_hidden_state - expected).norm(dim=2).median()

    x = x.to(device, torch.float32 if device == "cpu" else torch.float16)
    decoder = nybble.Decoder.from_model(body.to(x), capacity=60)
    decoder.cache = decoder.new_cache(2, dtype="fp8")
    for own, scales in zip(decoder.cache.scales, SCALES, strict=True):
        own.copy_(scales)
    found = [torch.stack(decoder.prefill(list(x[:, :50]))), decoder.step(x[:, 50:54])]
    decoder = copy.deepcopy(decoder)
    found += [decoder.step(one) for one in x[:, 54:].split(1, 1)]
    errors = (torch.cat(found, 1).cpu() - expected).norm(dim=2)
    assert max(part.median() for part in errors.split([50, 4, 6], 1)) < rounding / 5
    assert decoder.cache.nbytes * x.itemsize == decoder.new_cache(2).nbytes


def with_scales(folder, scales):
    model = llama(num_hidden_layers=2, num_key_value_heads=2)
    nybble.quantize_(model)
    model.save_pretrained(folder / "own")
    folder = converted(folder / "own", "modelopt")
    file = folder / "model.safetensors"
    named = {f"model.layers.{name}": torch.tensor(scale) for name, scale in scales.items()}
    save_file(load_file(file) | named, file, {"format": "pt"})
    return nybble.from_pretrained(folder)


def test_generate_takes_the_checkpoints_scales(tmp_path):
    first = {"0.self_attn.k_proj.k_scale": 0.5, "0.self_attn.v_proj.v_scale": 0.25}
    model = with_scales(
        tmp_path, first | {"1.self_attn.k_scale": [[[2.0]], [[3.0]]], "1.self_attn.v_scale": [4.0]}
    )
    cache, ids = nybble.Cache(), torch.tensor([[5, 6, 7]])
    for dtype, expected in (("fp8", [[[0.5, 0.5], [0.25, 0.25]], [[2, 3], [4, 4]]]), ("auto", [])):
        nybble.generate(model, ids, max_new_tokens=3, kv_cache_dtype=dtype, cache=cache)
        assert [own.tolist() for own in cache._store._memory.cache.scales] == expected
        assert cache.reused == 0


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        ({"0.self_attn.kv_scale": 1.0}, r"cache 1: expected a positive k_scale.*found \[\]"),
        ({"0.self_attn.k_scale": 1.0, "0.self_attn.v_scale": 0.0}, r"cache 0: .* v_scale.*found \[0.0\]"),
    ],
)
def test_missing_and_wrong_scales_are_named(tmp_path, scales, message):
    model, ids = with_scales(tmp_path, scales), torch.tensor([[5, 6, 7]])
    with pytest.raises(nybble.Error, match=message):
        nybble.generate(model, ids, kv_cache_dtype="fp8")
    assert nybble.generate(model, ids, max_new_tokens=1).shape == (1, 4)


def test_it_is_refused_where_it_would_be_ignored():
    with pytest.raises(nybble.Error, match=r"an FP8 cache needs the fused decoder: .*num_beams"):
        nybble.generate(llama(), torch.tensor([[5, 6]]), kv_cache_dtype="fp8", num_beams=2)
    with pytest.raises(nybble.Error, match="found 'int4'"):
        nybble.generate(llama(), torch.tensor([[5, 6]]), kv_cache_dtype="int4")
