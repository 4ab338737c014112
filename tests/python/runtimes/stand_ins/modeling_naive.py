"""Remote code built as Naive's is: DeepSeek-V3's router and experts, under inference mode."""

import torch
import transformers
from torch import nn
from transformers import conversion_mapping
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Experts, DeepseekV3TopkRouter

conversion_mapping.register_checkpoint_conversion_mapping(
    "naive_n05_flash", conversion_mapping.get_checkpoint_conversion_mapping("deepseek_v3"), overwrite=True
)


class NaiveConfig(transformers.Qwen3Config):
    model_type = "naive_n05_flash"


class Mixture(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.gate, self.experts = DeepseekV3TopkRouter(config), DeepseekV3Experts(config)

    def forward(self, x):
        _, weights, ids = self.gate(x)
        return self.experts(x.flatten(0, -2), ids, weights).view_as(x)


class NaiveForCausalLM(transformers.Qwen3ForCausalLM):
    config_class = NaiveConfig

    def __init__(self, config):
        super().__init__(config)
        for block in self.model.layers[1:]:
            block.mlp = Mixture(config)
        self.post_init()

    @torch.inference_mode()
    def forward(self, input_ids=None, attention_mask=None, position_ids=None, logits_to_keep=0, **options):
        return super().forward(
            input_ids, attention_mask, position_ids, logits_to_keep=logits_to_keep, **options
        )
