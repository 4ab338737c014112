"""The blocks around packed experts."""

from torch import nn

from nybble._layers.experts import Experts


def adapt_mixtures(model: nn.Module) -> None:
    """Makes every block call its packed experts with ids and weights. Only Llama 4's do not already."""
    for module in model.modules():
        if type(module).__name__ == "Llama4TextMoe" and isinstance(module.experts, Experts):
            from nybble._hf.llama4 import Llama4Mixture

            module.__class__ = Llama4Mixture
