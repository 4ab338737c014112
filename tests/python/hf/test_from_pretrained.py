import json
import subprocess
import sys

import nybble
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from support import converted, quantized, relative_error


def test_gives_the_logits_of_the_dequantised_model(tiny_llama, tmp_path, format, device):
    folder = quantized(tiny_llama, tmp_path, format)
    dense = transformers.AutoModelForCausalLM.from_pretrained(converted(folder, "f32"))
    model = nybble.from_pretrained(
        folder, device_map=device, dtype=torch.float32 if device == "cpu" else "auto"
    )
    assert type(model) is transformers.LlamaForCausalLM
    assert sum(isinstance(module, nybble.Linear) for module in model.modules()) == 14
    tokens = torch.randint(96, (2, 40))
    with torch.no_grad():
        error = relative_error(model(tokens.to(device)).logits, dense(tokens).logits)
    assert error < (1e-5 if device == "cpu" else 0.03)


@pytest.mark.parametrize(("dtype", "expected"), [("auto", torch.bfloat16), (torch.float16, torch.float16)])
def test_arguments_reach_transformers(tiny_llama, tmp_path, dtype, expected):
    folder = quantized(tiny_llama, tmp_path, "fp8")
    model = nybble.from_pretrained(folder, dtype=dtype, attn_implementation="eager", rms_norm_eps=0.5)
    assert (model.dtype, model.config._attn_implementation, model.model.norm.variance_epsilon) == (
        expected,
        "eager",
        0.5,
    )


def test_generates_with_a_compiled_static_cache(tiny_llama, tmp_path, device):
    dtype = torch.float32 if device == "cpu" else torch.float16
    model = nybble.from_pretrained(quantized(tiny_llama, tmp_path, "nvfp4"), device_map=device, dtype=dtype)
    prompt = torch.randint(3, 96, (1, 6), device=device)
    config = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
    config._compile_all_devices = True
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
    compiled = model.generate(prompt, cache_implementation="static", compile_config=config, **options)
    assert hasattr(model, "_compiled_call")
    assert torch.equal(compiled, model.generate(prompt, **options))


def test_a_model_whose_code_inspects_weights(tmp_path):
    config = transformers.T5Config(vocab_size=50, d_model=64, d_kv=16, d_ff=96, num_layers=1, num_heads=4)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "t5")
    folder = quantized(tmp_path / "t5", tmp_path, "nvfp4")
    dense = transformers.T5ForConditionalGeneration.from_pretrained(converted(folder, "f32"))
    inputs = {"input_ids": torch.randint(50, (1, 7)), "decoder_input_ids": torch.randint(50, (1, 3))}
    assert relative_error(nybble.from_pretrained(folder)(**inputs).logits, dense(**inputs).logits) < 1e-5


def test_a_broken_checkpoint_never_loads(tiny_llama, tmp_path):
    folder = quantized(tiny_llama, tmp_path, "nvfp4")
    good = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    up = "model.layers.0.mlp.up_proj"
    nan_scales = torch.full_like(good[f"{up}.weight_scale"].view(torch.uint8), 0x7F).view(torch.float8_e4m3fn)
    cases = {
        f"found nothing for {up}.weight": {k: v for k, v in good.items() if not k.startswith(up)},
        "mlp.side_proj: expected a Linear": {k.replace("up_proj", "side_proj"): v for k, v in good.items()},
        f"{up}: expected finite": good | {f"{up}.weight_scale": nan_scales},
        r"model.norm.weight: expected shape \[256\], found \[1\]": good
        | {"model.norm.weight": torch.ones(1)},
        "from 256 to 7 features": {k: v[:7] if k.startswith(up) else v for k, v in good.items()},
    }
    for message, tensors in cases.items():
        save_file(tensors, folder / "model.safetensors")
        with pytest.raises(nybble.Error, match=message):
            nybble.from_pretrained(folder)


PEAK_MEMORY = """
import json, sys, nybble, transformers
def peak():
    return next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith("VmHWM"))
nybble.from_pretrained(sys.argv[1])
before = peak()
nybble.from_pretrained(sys.argv[2])
print(json.dumps(peak() - before))
"""


def test_loading_never_builds_the_dense_weight(tiny_llama, tmp_path):
    sizes = {"vocab_size": 8, "hidden_size": 1024, "intermediate_size": 16384, "num_attention_heads": 8}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes)).bfloat16()
    model.save_pretrained(tmp_path / "wide")
    folders = [quantized(tiny_llama, tmp_path, "fp8"), quantized(tmp_path / "wide", tmp_path, "nvfp4")]
    result = subprocess.run([sys.executable, "-c", PEAK_MEMORY, *folders], capture_output=True, check=True)
    # The mapped file and the packed copy are 0.28 of the dense model each; one dense weight would add 0.31.
    assert json.loads(result.stdout) < 0.75 * model.get_memory_footprint()


SENTENCES = ["A cat sleeps on the sofa.", "The kitten is napping on a couch.", "Interest rates rose again."]


def embed(model, folder, sentences):
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(sentences, padding=True, return_tensors="pt")
    with torch.no_grad():
        states = model(**inputs.to(model.device)).last_hidden_state.float()
    return torch.nn.functional.normalize((states * inputs["attention_mask"][..., None]).sum(1)).cpu()


@pytest.mark.network
def test_a_real_model_keeps_its_meaning(encoder, tmp_path):
    folder = quantized(encoder, tmp_path, "nvfp4")
    found = embed(nybble.from_pretrained(folder, dtype=torch.float32), folder, SENTENCES)
    original = embed(nybble.from_pretrained(encoder, dtype=torch.float32), folder, SENTENCES)
    assert (found * original).sum(1).min() > 0.95
    assert found[0] @ found[1] > found[0] @ found[2] + 0.4


@pytest.mark.gpu
@pytest.mark.network
def test_a_real_model_agrees_between_the_gpu_and_the_cpu(encoder, tmp_path, format):
    folder = quantized(encoder, tmp_path, format)
    on_cpu = nybble.from_pretrained(folder, dtype=torch.float32)
    for dtype, allowed in ((torch.float16, 0.003), (torch.bfloat16, 0.02)):
        on_gpu = nybble.from_pretrained(folder, dtype=dtype, device_map="cuda")
        for sentences in (SENTENCES[:1], SENTENCES * 8):  # Decode, then prefill.
            assert (
                relative_error(embed(on_gpu, folder, sentences), embed(on_cpu, folder, sentences)) < allowed
            )
