"""A tiny Flux, alone and in its pipeline."""

import diffusers
import nybble
import pytest
import torch

from support import converted, quantized, relative_error, run, tensors_of


def flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=16, num_layers=1, num_single_layers=1, attention_head_dim=32, num_attention_heads=2,
        joint_attention_dim=32, pooled_projection_dim=32, axes_dims_rope=(8, 12, 12),
    )  # fmt: skip
    return model.bfloat16().eval()


def pipeline_of(transformer):
    vae = diffusers.AutoencoderKL(block_out_channels=(32,), latent_channels=4, shift_factor=0.0)
    absent = dict.fromkeys(["text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
    return diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(), vae, transformer=transformer, **absent
    )


def latents(pipeline):
    random = torch.Generator().manual_seed(0)
    prompt = {
        "prompt_embeds": torch.randn(1, 6, 32, generator=random),
        "pooled_prompt_embeds": torch.randn(1, 32, generator=random),
    }
    prompt = {name: value.to(pipeline.transformer.dtype) for name, value in prompt.items()}
    pipeline.set_progress_bar_config(disable=True)
    return pipeline(
        **prompt, height=8, width=8, num_inference_steps=2, generator=random, output_type="latent"
    ).images


def packed_names(model):
    return {name for name, module in model.named_modules() if isinstance(module, nybble.Linear)}


def test_a_model_is_packed_in_its_blocks_and_comes_back(tmp_path):
    model = flux()
    model.save_pretrained(tmp_path / "plain")
    nybble.quantize_(model)
    names = packed_names(model)
    assert {"single_transformer_blocks.0.proj_out", "transformer_blocks.0.attn.to_q"} <= names
    assert not any("norm" in name or "blocks" not in name for name in names)

    model.save_pretrained(tmp_path / "saved")
    by_command = quantized(tmp_path / "plain", tmp_path, "nvfp4")
    assert tensors_of(tmp_path / "saved").keys() == tensors_of(by_command).keys()
    for folder in (tmp_path / "saved", by_command):
        loaded = nybble.from_pretrained(folder)
        assert (packed_names(loaded), loaded.dtype) == (names, torch.bfloat16)
        assert torch.equal(latents(pipeline_of(loaded)), latents(pipeline_of(model)))
        with pytest.raises(ValueError, match="Unknown quantization type"):
            diffusers.FluxTransformer2DModel.from_pretrained(folder)


def test_a_pipeline(tmp_path, capfd):
    pipeline_of(flux()).save_pretrained(plain := tmp_path / "plain")
    (plain / "vae/notes.txt").write_text("private")
    packed = quantized(plain, tmp_path, "nvfp4")
    assert "not copied: vae/notes.txt" in capfd.readouterr().err
    absent = dict.fromkeys(["text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
    pipeline = nybble.from_pretrained(packed, dtype=torch.float32, **absent)
    assert packed_names(pipeline.transformer)
    expected = latents(diffusers.FluxPipeline.from_pretrained(converted(packed, "f32"), **absent))
    assert relative_error(latents(pipeline), expected) < 1e-4

    pipeline.save_pretrained(tmp_path / "again")
    assert torch.equal(
        latents(nybble.from_pretrained(tmp_path / "again", dtype=torch.float32, **absent)), latents(pipeline)
    )

    (packed / "transformer/mine.txt").write_text("kept")
    assert run("quantize", plain, packed, "--format", "fp8") == 1
    assert run("quantize", plain, packed, "--format", "fp8", "--overwrite") == 0
    assert (packed / "transformer/mine.txt").read_text() == "kept"
    assert not any("packed" in key for key in tensors_of(packed / "transformer"))
    assert run("quantize", plain, plain, "--format", "fp8", "--overwrite") == 1
