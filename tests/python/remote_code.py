"""Folders of tiny models that bring their own code, as Mage-VL and Naive do."""

import json
import shutil
from pathlib import Path

import torch
import transformers

from support import add_tokenizer

SIZES = {
    "vocab_size": 96, "hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 64, "initializer_range": 0.06, "bos_token_id": 1,
}  # fmt: skip


def remote_model(folder, module, config_class, model_class, **fields):
    """With random weights, built by Transformers from the code in the folder."""
    folder.mkdir(exist_ok=True)
    shutil.copy(Path(__file__).parent / "runtimes" / "stand_ins" / f"{module}.py", folder)
    classes = {"AutoConfig": f"{module}.{config_class}", "AutoModelForCausalLM": f"{module}.{model_class}"}
    (folder / "config.json").write_text(
        json.dumps(fields | {"architectures": [model_class], "auto_map": classes})
    )
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        config, trust_remote_code=True, dtype=torch.bfloat16
    )
    add_tokenizer(folder, bos_token="!")
    return model.eval()
