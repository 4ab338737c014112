"""PEFT's LoRA on packed models."""

import warnings

import nybble
import peft
import pytest
import torch
import transformers

from support import converted, gpt_oss, llama, logits, quantized, relative_error, with_extras


def adapted(model, targets="all-linear", **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, **options))


def gradients(model):
    ids = torch.arange(24, device=model.device).view(2, 12) * 5 % 96
    model(ids, labels=ids).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize(("make", "targets"), [(llama, "all-linear"), (gpt_oss, ["q_proj", "o_proj"])])
def test_gradients_are_those_of_a_dequantised_copy(make, targets, device, tmp_path):
    make().save_pretrained(tmp_path / "plain")
    folder = quantized(tmp_path / "plain", tmp_path, "nvfp4")
    dtype, allowed = (torch.float32, 1e-4) if device == "cpu" else (torch.bfloat16, 0.2)
    packed, dense = (
        adapted(nybble.from_pretrained(path, dtype=dtype), targets, init_lora_weights=False).to(device)
        for path in (folder, converted(folder, "f32"))
    )
    found, expected = gradients(packed), gradients(dense)
    assert found.keys() == expected.keys()
    assert max(relative_error(found[name], expected[name]) for name in found) < allowed


@pytest.mark.parametrize("has_extras", [False, True])
def test_a_small_adapter_is_a_term_of_its_own_and_no_dense_weight_is_kept(has_extras):
    layer = nybble.Linear.from_float(torch.nn.Linear(256, 128))
    weight = (with_extras(layer) if has_extras else layer).dequantize()
    model = adapted(torch.nn.Sequential(layer), ["0"], init_lora_weights=False)
    wrapper = model.base_model.model[0]
    least = weight.view(128, -1, 16).abs().amax(-1).min()
    wrapper.lora_B.default.weight.data *= 0.009 * least / wrapper.get_delta_weight("default").abs().max()
    delta, x, kept = wrapper.get_delta_weight("default"), torch.randn(5, 256, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: (kept.append(t.nbytes), t)[1], lambda t: t):
        y = model(x)
    assert max(kept) < weight.numel()
    assert relative_error(y - layer(x), x @ delta.T) < 1e-3
    y.sum().backward()
    assert relative_error(x.grad[0], (weight + delta).sum(0)) < 1e-5
    with pytest.raises(nybble.Error, match="keep the adapter apart"):
        model.merge_and_unload()


def test_a_saved_adapter_serves_by_every_route(tiny_llama, tmp_path):
    folder = quantized(tiny_llama, tmp_path, "mxfp4")
    model, plain = (
        adapted(nybble.from_pretrained(folder), init_lora_weights=False),
        nybble.from_pretrained(folder),
    )
    model.save_pretrained(tmp_path / "adapter")
    expected = logits(model)
    assert relative_error(logits(plain), expected) > 0.3
    again = peft.PeftModel.from_pretrained(nybble.from_pretrained(folder), tmp_path / "adapter")
    assert torch.equal(logits(again), expected)
    plain.load_adapter(tmp_path / "adapter")
    assert relative_error(logits(plain), expected) < 0.1
    ids = torch.tensor([[5, 6, 7]])
    for one in again, plain:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "generating")
            found = nybble.generate(one, ids, max_new_tokens=4)
        assert torch.equal(found, one.generate(ids, max_new_tokens=4))


@pytest.mark.network
def test_training_lowers_the_loss_of_a_real_model(real_model, tmp_path):
    folder = quantized(real_model, tmp_path, "nvfp4")
    model = adapted(nybble.from_pretrained(folder, dtype=torch.float32), ["q_proj", "v_proj", "c_attn"])
    text = "A nybble is half a byte, and the lighthouse keeper of Quarn counts his herring in them."
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    optimiser, losses = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 5e-3), []
    for _ in range(6):
        optimiser.zero_grad()
        (loss := model(ids, labels=ids).loss).backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < 0.7 * losses[0]
