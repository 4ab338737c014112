"""A model of gpt-oss-120b's shape with random weights, on one GPU, in Transformers' loop."""

import copy
from functools import partial
from typing import Any

import nybble
import torch
import transformers
from generate import measure, print_rows


def random_model() -> Any:
    """As released: MXFP4 experts, and the rest in BF16. Every block has a copy of the same experts."""
    config = transformers.GptOssConfig(num_hidden_layers=36, num_local_experts=128, num_experts_per_tok=4)
    with torch.device("meta"):
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    mlps = [block.mlp for block in model.model.layers]
    dense = mlps[0].experts.to_empty(device="cuda")
    for parameter in dense.parameters():
        parameter.normal_(std=config.initializer_range)
    experts = nybble.Experts.from_float(dense, "mxfp4")
    for mlp in mlps:
        del mlp.experts
    del dense
    model.to_empty(device="cuda")
    for name, parameter in model.named_parameters():
        parameter.normal_(mean="norm" in name, std=config.initializer_range)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).cuda()
    for mlp in mlps:
        mlp.experts = copy.deepcopy(experts)
    return model


@torch.no_grad()
def main() -> None:
    model = random_model()
    size = model.get_memory_footprint() / 1e9
    print(
        f"{torch.cuda.get_device_name()}, Transformers {transformers.__version__}; {size:.1f} GB of weights\n"
    )
    eager = partial(model.generate, eos_token_id=None)
    print_rows([measure("gpt-oss-120b, eager", model, eager, runs=1)])  # Compiling takes minutes.
    print_rows([measure("gpt-oss-120b, compiled", model, partial(eager, cache_implementation="static"))])


if __name__ == "__main__":
    main()
