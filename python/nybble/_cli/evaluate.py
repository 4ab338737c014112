"""`nybble eval`: the figures go to stdout, and progress to stderr."""

import json
import sys
from dataclasses import asdict
from typing import Any

import torch
import transformers

from nybble._base import hub
from nybble._base.terminal import counted, say
from nybble._cli.device import choose_device
from nybble._core import Error, printable
from nybble._hf.folder import tokenizer_of
from nybble._hf.load import from_pretrained
from nybble._measure import texts
from nybble._measure.blame import Blame, LayerBlame
from nybble._measure.blame_report import check_can_plot, plot, print_layers
from nybble._measure.divergence import Divergence, measure

_MAX_LAYER_ERROR = 0.5  # Rounding to any of our formats stays far below this.


def _load(source: str, device: str, activations: str, trusted: bool) -> Any:
    """In float32 on the CPU, which keeps the model's own rounding out of the figures."""
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    model = from_pretrained(
        source, activations=activations, device_map=device, dtype=dtype, trust_remote_code=trusted
    )
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise Error(f"{source}: expected a causal language model, found {type(model).__name__}")
    return model.requires_grad_(False)


def _print_totals(totals: Divergence, text: str | None) -> None:
    error = "" if totals.kl_standard_error is None else f" +- {totals.kl_standard_error:.2g}"
    print(
        f"tokens           {totals.tokens}, of "
        f"{printable(text) if text else 'text that the original sampled'}\n"
        f"KL divergence    {totals.kl:.4g}{error} nats a token\n"
        f"top-1 agreement  {totals.top1_agreement:.1%}\n"
        f"perplexity       {totals.perplexity:.3f}, against {totals.original_perplexity:.3f}"
    )


def _warn_if_unlike(layers: list[LayerBlame]) -> None:
    worst = max(layers, key=lambda layer: layer.relative_error, default=None)
    if worst is not None and worst.relative_error > _MAX_LAYER_ERROR:
        say(
            f"warning: {worst.name} is {worst.relative_error:.0%} off the original's layer. "
            "It is damaged, or the model is rotated or has another original, and the shares mean nothing."
        )


def evaluate(
    source: str,
    revision: str | None,
    against: str,
    against_revision: str | None,
    text: str | None,
    device: str,
    trust_remote_code: bool,
    activations: str,
    picture: str | None,
    tokens: int,
    context: int,
    seed: int,
    by_layer: bool,
    as_json: bool,
) -> None:
    transformers.logging.disable_progress_bar()
    if picture:
        check_can_plot(picture)
    folder, device = hub.resolve(against, revision=against_revision), choose_device(device)
    model, original = (
        _load(hub.resolve(source, revision=revision), device, activations, trust_remote_code),
        _load(folder, device, "auto", trust_remote_code),
    )
    if context > (longest := getattr(original.config, "max_position_embeddings", context)):
        raise Error(f"{against}: expected a --context of at most {longest}, found {context}")
    amount = texts.Amount(tokens, context, seed)
    windows = (
        texts.from_file(text, original, amount)
        if text
        else texts.sampled(original, tokenizer_of(original), amount)
    )

    blame = Blame(model, original, len(windows)) if by_layer else None
    totals = measure(model, original, counted(windows, "measuring"), blame)
    layers = blame.layers() if blame else []
    _warn_if_unlike(layers)
    if as_json:
        print(json.dumps(asdict(totals) | {"layers": [asdict(layer) for layer in layers]}, indent=2))
    else:
        _print_totals(totals, text)
        print_layers(layers)
    sys.stdout.flush()
    if picture:
        plot(layers, picture)
