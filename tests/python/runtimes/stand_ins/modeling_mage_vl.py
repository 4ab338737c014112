"""Remote code with Mage-VL's module tree: Transformers' Qwen3 behind a small vision tower."""

import transformers
from torch import nn
from transformers.modeling_outputs import CausalLMOutputWithPast


class MageVLConfig(transformers.PreTrainedConfig):
    model_type = "mage_vl"

    def __init__(self, text_config=None, vision_config=None, image_token_id=95, **fields):
        self.text_config = transformers.Qwen3Config(**(text_config or {}))
        self.vision_config, self.image_token_id = vision_config or {}, image_token_id
        super().__init__(**fields)


class MageVLForConditionalGeneration(transformers.PreTrainedModel, transformers.GenerationMixin):
    config_class, base_model_prefix, _supports_sdpa = MageVLConfig, "model", True

    def __init__(self, config):
        super().__init__(config)
        width = config.text_config.hidden_size
        self.model = nn.Module()
        self.model.visual = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, width))
        self.model.language_model = transformers.Qwen3Model(config.text_config)
        self.lm_head = nn.Linear(width, config.text_config.vocab_size, bias=False)
        if getattr(config, "mage_vl_quantization", None):  # Its runtime swaps in layers of its own here.
            for block in self.model.language_model.layers:
                block.mlp.up_proj = nn.Identity()
        self.post_init()

    def get_input_embeddings(self):
        return self.model.language_model.embed_tokens

    def forward(self, input_ids, pixel_values=None, logits_to_keep=0, attention_mask=None, **options):
        hidden = self.get_input_embeddings()(input_ids)
        if pixel_values is not None and (patches := input_ids == self.config.image_token_id).any():
            hidden = hidden.masked_scatter(patches[..., None], self.model.visual(pixel_values))
        output = self.model.language_model(inputs_embeds=hidden, attention_mask=attention_mask, **options)
        logits = self.lm_head(output.last_hidden_state[:, -logits_to_keep:])
        return CausalLMOutputWithPast(logits=logits, past_key_values=output.past_key_values)
