"""From the generation settings to a drafter."""

from typing import Any

from nybble._base.errors import naming, refuse
from nybble._core import Error
from nybble._runtime.network import Network
from nybble._runtime.settings import Drafting
from nybble._runtime.speculation.drafter import Drafter
from nybble._runtime.speculation.lookup import Lookup
from nybble._runtime.speculation.models import Assistant, Mtp


def drafter_for(target: Network, drafting: Drafting, assistant: Any) -> Drafter:
    """Raises Error, with the reason, if the fused decoder cannot run it."""
    if drafting.source == "lookup":
        return Lookup(drafting.ngram, target.like.device)
    if drafting.source == "mtp":
        return Mtp(target, drafting.max_tokens)
    with naming("assistant_model"):
        network = Network(assistant)
        if network.head is None:
            raise Error(f"expected a model with a head, found a {type(assistant).__name__}")
        if (found := _vocabulary_and_device(network)) != (expected := _vocabulary_and_device(target)):
            raise Error(f"expected {expected}, found {found}")
        if network.longest is not None:
            raise Error("expected rotary frequencies that do not change with the length, found longrope")
        refuse(network.why_not_for(0))
    return Assistant(network)


def _vocabulary_and_device(network: Network) -> str:
    head: Any = network.head
    inputs = network.body.embed_tokens.num_embeddings
    return f"{inputs} tokens in and {head.out_features} out on {network.like.device}"
