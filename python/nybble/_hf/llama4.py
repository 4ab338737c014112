"""Llama 4's block of experts, for packed ones."""

from torch import Tensor
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe

from nybble._base.modules import pickled
from nybble._layers.experts import with_weighted_inputs


@pickled
class Llama4Mixture(Llama4TextMoe):
    """Its base class sends every token to every expert. This sends each only to those that it chose."""

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.top_k)
        return self.shared_expert(x) + with_weighted_inputs(self.experts, x, ids, weights), logits
