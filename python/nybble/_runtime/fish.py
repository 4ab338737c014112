"""Fish Speech's dual autoregressive model, such as S2-Pro, on two fused decoders.

A frame is a token and a code from each codebook. The slow stack takes one step and chooses the token, which
is also the first code. The fast stack then starts anew from the slow one's output, and chooses the others.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from nybble._base.modules import has_hooks
from nybble._core import Error
from nybble._layers.fused import Norm, rms_norm
from nybble._runtime.decoder import Decoder
from nybble._runtime.replay import Loop, generator_lock
from nybble._runtime.spec import Block

_END = "<|im_end|>"
_WINDOW = 10  # A token that one of so many frames before has had is drawn again, more freely.


class _Draw(NamedTuple):
    temperature: float
    top_p: float
    top_k: int


def _likeliest(logits: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Their tokens, their log-probabilities, and the share of each with those before it."""
    shares, order = logits.softmax(-1, dtype=torch.float32).topk(min(count, logits.shape[1]))
    return order, shares.log(), shares.cumsum(-1)


class _Sampler:
    """Unlike Transformers, Fish applies top_p before the temperature. A frame's noise is drawn at once,
    which spares launches.
    """

    def __init__(self, draw: _Draw, draws: int, device: torch.device) -> None:
        """The last of a frame's draws is the free one."""
        self.top_k, first = draw.top_k, torch.arange(draw.top_k, device=device) == 0
        temperatures, top_p = torch.tensor([draw[:2]] * (draws - 1) + [(1.0, 0.9)], device=device).T[
            ..., None
        ]
        self._temperatures, self._limits = temperatures, torch.where(first, math.inf, top_p)
        self._noise = torch.empty_like(self._limits)

    def begin_frame(self) -> None:
        """The largest of log p - T log Exp(1) is a draw from p^(1/T)."""
        self._noise.exponential_().clamp_(min=1e-30).log_().mul_(self._temperatures)

    def __call__(self, likeliest: tuple[Tensor, Tensor, Tensor], draw: int) -> Tensor:
        order, logs, sums = likeliest
        own = draw, slice(order.shape[1])
        scores = (logs - self._noise[own]).masked_fill_(sums > self._limits[own], -math.inf)
        return order.gather(1, scores.argmax(-1, keepdim=True))[0]


def _norm(module: Any) -> Norm:
    return Norm(module.weight.detach(), module.eps, "torch" if isinstance(module, nn.RMSNorm) else "llama")


def _block(layer: Any) -> Block:
    attention, mlp = layer.attention, layer.feed_forward
    return Block(
        attention_norm=_norm(layer.attention_norm),
        qkv=[attention.wqkv],
        query_norm=_norm(attention.q_norm) if attention.attention_qk_norm else None,
        key_norm=_norm(attention.k_norm) if attention.attention_qk_norm else None,
        out=attention.wo,
        mlp_norm=_norm(layer.ffn_norm),
        gate=mlp.w1,
        up=mlp.w3,
        down=mlp.w2,
    )


def _decoder(layers: Sequence[Any], turns: Tensor, norm: Norm | None) -> Decoder:
    """`turns` is Fish's table of [positions, head_dim / 2, cosine and sine]."""
    attention, (cos, sin) = layers[0].attention, turns.unbind(-1)
    return Decoder(
        [_block(layer) for layer in layers],
        heads=attention.n_head,
        kv_heads=attention.n_local_heads,
        cos=cos,
        sin=sin,
        adjacent_pairs=True,
        norm=norm,
    )


class FishDecoder:
    """Runs a `DualARTransformer` of `fish_speech`. On a GPU, a whole frame is one replay of a graph.

    Its layers may be packed or not. Make a new decoder after moving or replacing them.
    """

    def __init__(self, model: Any) -> None:
        if type(model).__name__ != "DualARTransformer":
            raise Error(f"expected a DualARTransformer of fish_speech, found a {type(model).__name__}")
        if hooked := [name for name, module in model.named_modules() if has_hooks(module)]:
            raise Error(f"expected modules without hooks, found some on {hooked[0] or 'the model'}")
        self._model, config, device = model, model.config, model.embeddings.weight.device
        ids = config if hasattr(config, "semantic_begin_id") else model.tokenizer
        self._first, self._last = ids.semantic_begin_id, ids.semantic_end_id
        self._end = model.tokenizer.get_token_id(_END)
        if not 0 <= self._first < self._last < config.vocab_size:
            raise Error(f"expected a range of semantic tokens, found {self._first} to {self._last}")
        self._choices = torch.tensor([*range(self._first, self._last + 1), self._end], device=device)
        self._offsets = torch.arange(config.num_codebooks, device=device) * config.codebook_size
        self._head = self._head_for_choices()
        self._fast = _decoder(model.fast_layers, model.fast_freqs_cis, _norm(model.fast_norm))

    def _head_for_choices(self) -> Callable[[Tensor], Tensor]:
        """Only one row in forty of S2-Pro's head can be chosen, so only those are read."""
        model, choices = self._model, self._choices
        if not model.config.tie_word_embeddings:
            return lambda hidden: model.output(hidden)[:, choices]
        rows = model.embeddings.weight.detach()[choices]
        return lambda hidden: functional.linear(hidden, rows)

    @torch.no_grad()
    def generate(
        self,
        *,
        prompt: Tensor,
        max_new_tokens: int = 0,
        temperature: float | Tensor = 1.0,
        top_p: float | Tensor = 0.9,
        top_k: int = 30,
        **others: Any,
    ) -> Tensor:
        """The prompt of [1 + codebooks, frames] with its new frames. Zero fills the model's context.

        It takes the arguments of Fish's `inference.generate`, and can stand in for that.
        """
        config, draw = self._model.config, _Draw(float(temperature), float(top_p), top_k)
        self._check(prompt, draw, others)
        room = config.max_seq_len - prompt.shape[1]
        count = min(max_new_tokens, room) if max_new_tokens > 0 else room
        slow = _decoder(self._model.layers, self._model.freqs_cis[: prompt.shape[1] + count], None)
        # A frame, and whether all its logits were finite.
        outbox = self._choices.new_empty(len(prompt) + 1)
        recent = self._choices.new_full((_WINDOW,), -1)
        widest = max(len(self._choices), config.codebook_size)
        sampler = _Sampler(draw._replace(top_k=min(top_k, widest)), config.num_codebooks + 1, outbox.device)

        def step() -> None:
            self._choose_frame(slow.step(self._embed(outbox[None, :-1])), sampler, recent, outbox)

        (hidden,) = slow.prefill([self._embed(prompt.T.to(outbox))])
        with generator_lock:
            self._choose_frame(hidden[-1:], sampler, recent, outbox)
        recent.fill_(-1)  # Fish does not count the first frame.
        frames = []
        with closing(Loop().repeated(step, outbox, count)) as outboxes:
            for *frame, is_finite in map(Tensor.tolist, outboxes):
                if not is_finite:
                    raise Error("expected finite logits, found NaN or Inf")
                frames.append(frame)
                if frame[0] == self._end:
                    break
        return torch.cat([prompt, prompt.new_tensor(frames).T], 1)

    def _check(self, prompt: Tensor, draw: _Draw, others: dict[str, Any]) -> None:
        config = self._model.config
        if (
            prompt.dim() != 2
            or len(prompt) != 1 + config.num_codebooks
            or not 0 < prompt.shape[1] < config.max_seq_len
        ):
            raise Error(
                f"expected a prompt of [{1 + config.num_codebooks}, 1 to {config.max_seq_len - 1}], "
                f"found {list(prompt.shape)}"
            )
        if (
            prompt.min() < 0
            or prompt[0].max() >= config.vocab_size
            or prompt[1:].max() >= config.codebook_size
        ):
            raise Error(f"expected tokens below {config.vocab_size} and codes below {config.codebook_size}")
        if not (draw.temperature >= 0 and 0 < draw.top_p <= 1 and draw.top_k >= 1):
            raise Error(f"expected a temperature from 0, top_p up to 1 and top_k from 1, found {tuple(draw)}")
        idle = {"model": self._model, "audio_parts": None, "num_samples": 1}
        for name, value in others.items():
            if name == "repetition_penalty":
                warnings.warn("S2-Pro's sampling has no repetition_penalty, so it is not used", stacklevel=4)
            elif name not in ("audio_masks", "decode_one_token") and idle.get(name, self) is not value:
                raise Error(f"expected no {name} for the fused decoder, found one")

    def _embed(self, frames: Tensor) -> Tensor:
        """[frames, width], from [frames, 1 + codebooks]. The codes beside a token of text mean nothing."""
        model, tokens = self._model, frames[:, 0]
        is_sound = ((tokens >= self._first) & (tokens <= self._last))[:, None]
        text: Tensor = model.embeddings(tokens)
        sound = text + model.codebook_embeddings(frames[:, 1:] + self._offsets).sum(1)
        if model.config.scale_codebook_embeddings:
            sound = sound / math.sqrt(frames.shape[1])
        return torch.where(is_sound, sound, text)

    def _choose_frame(self, hidden: Tensor, sampler: _Sampler, recent: Tensor, outbox: Tensor) -> None:
        model, fast = self._model, self._fast
        normed = cast(Tensor, rms_norm(hidden, _norm(model.norm)))
        logits = [self._head(normed)]
        sampler.begin_frame()
        likeliest = _likeliest(logits[0], sampler.top_k)
        choice = sampler(likeliest, 0)
        is_repeat = (recent == choice).any() & (choice != len(self._choices) - 1)
        choice = torch.where(is_repeat, sampler(likeliest, -1), choice)
        recent.copy_(torch.cat([recent[1:], choice]))
        token = self._choices[choice]

        fast.reset()
        fast.step(
            model.fast_project_in(normed if getattr(model.config, "norm_fastlayer_input", False) else hidden)
        )
        codes = [(token - self._first).clamp(0, model.config.codebook_size - 1)]
        while len(codes) < model.config.num_codebooks:
            logits.append(model.fast_output(fast.step(model.fast_embeddings(codes[-1]))))
            codes.append(sampler(_likeliest(logits[-1], sampler.top_k), len(codes)))
        torch.cat([token, *codes, torch.cat(logits, 1).isfinite().all(1).long()], out=outbox)
