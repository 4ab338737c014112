"""Whole models of published shapes with random weights, on one GPU, by the wall clock."""

import argparse
import copy
import warnings
from functools import partial
from typing import Any

import nybble
import shapes
import torch
import transformers
from shapes import NEW_TOKENS, PROMPT
from timing import median_seconds, print_header, print_launches, print_row

BANDWIDTH = 3.0e12  # What a copy reaches on an H100.
PLAIN = ("lm_head", "in_proj_a", "in_proj_b")
COLUMNS = (
    "Batch",
    "Tokens/s",
    "Of the bandwidth limit",
    "First token, ms",
    "Each further step, us",
    "Distinct last tokens",
)


def random_model(name: str, format: str = "nvfp4") -> Any:
    """Layers of one shape have copies of the same packed weights. Each router has its own."""
    config = shapes.config_of(name)
    with torch.device("meta"):
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    format, made, packed = "mxfp4" if shapes.is_gpt_oss(name) else format, {}, {}
    for path, module in list(model.named_modules()):
        is_linear = (
            isinstance(module, torch.nn.Linear) and not path.endswith(PLAIN) and not shapes.is_gpt_oss(name)
        )
        if not is_linear and not path.endswith(".experts"):
            continue
        if (shape := tuple(parameter.shape for parameter in module.parameters())) not in made:
            for leaf, parameter in module.to_empty(device="cuda").named_parameters():
                shapes.draw(leaf, parameter)
            made[shape] = (nybble.Linear if is_linear else nybble.Experts).from_float(module, format)
            module.to_empty(device="meta")
        packed[path] = made[shape]
        model.set_submodule(path, torch.nn.Identity())
    for leaf, tensor in (*model.to_empty(device="cuda").named_parameters(), *model.named_buffers()):
        shapes.draw(leaf, tensor)
    model.tie_weights()
    for path, layer in packed.items():
        model.set_submodule(path, copy.deepcopy(layer))
    body = model.model
    body.rotary_emb = type(body.rotary_emb)(config).cuda()
    if hasattr(body.embed_tokens, "embed_scale"):
        body.embed_tokens.embed_scale.fill_(config.hidden_size**0.5)
    return model


def bytes_of_a_token(model: Any) -> float:
    """Its weights with the head's screen, the cache at the mean length, and each delta state twice."""
    config, total = model.config, 0.0
    for path, module in model.named_modules():
        own = sum(tensor.nbytes for tensor in (*module.parameters(False), *module.buffers(False)))
        if ".experts" in path:
            own *= (
                config.num_experts_per_tok
                / model.get_submodule(path.partition(".experts")[0]).experts.num_experts
            )
        total += 0 if path.endswith("embed_tokens") else own / 2 if path == "lm_head" else own
        if path.endswith("self_attn"):
            tokens = min(
                PROMPT + NEW_TOKENS // 2, getattr(module, "sliding_window", None) or PROMPT + NEW_TOKENS
            )
            total += 4 * config.num_key_value_heads * config.head_dim * tokens
        if path.endswith("linear_attn"):
            total += 8 * module.value_dim * module.head_k_dim
    return total


def measure(name: str, model: Any, generate: Any, batch: int, runs: int = 3) -> list[str]:
    def run(tokens: int) -> Any:
        return generate(shapes.prompts(batch).cuda(), max_new_tokens=tokens, eos_token_id=None)

    distinct = len(run(NEW_TOKENS if runs > 1 else 4)[:, -1].unique())
    whole, first = (median_seconds(partial(run, tokens), runs) for tokens in (NEW_TOKENS, 1))
    share = f"{bytes_of_a_token(model) / BANDWIDTH * NEW_TOKENS / whole:.0%}" if batch == 1 else ""
    step = (whole - first) / (NEW_TOKENS - 1)
    figures = f"{batch * NEW_TOKENS / whole:.0f}", share, f"{first * 1e3:.1f}", f"{step * 1e6:.0f}"
    return [name, str(batch), *figures, str(distinct)]


def profile(model: Any, batch: int) -> None:
    run = partial(nybble.generate, model, torch.randint(1000, 50000, (batch, 2 * PROMPT)).cuda())
    print_launches(partial(run, max_new_tokens=16, eos_token_id=None))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(shapes.SHAPES), help=", ".join(shapes.SHAPES))
    parser.add_argument("--batches", nargs="+", type=int, default=shapes.BATCHES)
    parser.add_argument("--launches", nargs="+", type=int, default=[], help="profile a step of these batches")
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, Transformers {transformers.__version__}")
    warnings.filterwarnings("error", "generating with Transformers|the model's step")
    print_header(["", *COLUMNS])
    for name in arguments.models:
        model, is_fused = random_model(name), not name.startswith("DeepSeek")
        for batch in arguments.batches if is_fused else [1]:
            print_row(measure(name, model, partial(nybble.generate, model), batch))
        if not is_fused:
            print_row(measure(f"{name}, Transformers' loop", model, model.generate, 1, runs=1))
        for batch in arguments.launches if is_fused else []:
            profile(model, batch)
        del model
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
