"""vLLM's layers as the decoder takes them. Each method raises Error for what the decoder cannot do."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.attention import Attention as TheirAttention
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from nybble._base.modules import is_idle_hook
from nybble._core import Error, Projection
from nybble._layers.fused import Norm
from nybble._runtime.spec import Attention, GatedDelta, Mlp, Moe, Router, SharedExpert
from nybble._vllm.experts import ExpertsMethod
from nybble._vllm.linear import LinearMethod
from nybble._vllm.swiglu import function_of

# These keep keys and values side by side in plain pages, and have the same metadata.
_BACKENDS = ("FLASH_ATTN", "TRITON_ATTN", "TRITON_FLASH_ATTN")


class Parts:
    """It notes which of vLLM's layers own the caches, and which give the angles."""

    def __init__(self, dtype: torch.dtype, rank: int, ranks: int, shared_rotary: nn.Module | None) -> None:
        self._dtype, self._rank, self.ranks, self._shared_rotary = dtype, rank, ranks, shared_rotary
        self.attention_layers: list[Any] = []
        self.delta_layers: list[Any] = []
        self.rotaries: list[nn.Module] = []  # An attention's `kind` is an index into these.
        self._used: set[int] = set()

    def tensor(self, tensor: Tensor) -> Tensor:
        self._used.add(id(tensor))
        return tensor.detach()

    def check_all_used(self, layers: nn.Module) -> None:
        for path, module in layers.named_modules():
            # A `forward` of its own is no hook here: vLLM rewrites those of Transformers' modules.
            if not all(map(is_idle_hook, (module._forward_hooks | module._forward_pre_hooks).values())):
                raise Error(f"expected modules without hooks, found some at layers.{path}")
            own = () if isinstance(module, TheirAttention) else module.named_parameters(recurse=False)
            if unused := [name for name, parameter in own if id(parameter) not in self._used]:
                raise Error(f"expected the family's usual parameters, found layers.{path}.{unused[0]}")

    def norm(self, module: Any) -> Norm:
        is_gemma = isinstance(module, GemmaRMSNorm) or type(module).__name__ == "Qwen3_5RMSNorm"
        if not is_gemma and (not isinstance(module, RMSNorm) or module.variance_size_override):
            raise Error(f"expected an RMSNorm over all channels, found {type(module).__name__}")
        return Norm(self.tensor(module.weight), module.variance_epsilon, "gemma" if is_gemma else "llama")

    def plain(self, linear: Any) -> Tensor:
        if not isinstance(linear.quant_method, UnquantizedLinearMethod):
            raise Error(f"expected a plain weight at {linear.prefix}, found a quantised one")
        return self.tensor(linear.weight)

    def inputs(self, *linears: Any) -> list[Any]:
        """Of layers that read the stream, which give this rank's outputs alone."""
        if self.ranks > 1 and (whole := [own for own in linears if getattr(own, "gather_output", True)]):
            raise Error(f"expected outputs that stay with their rank, found all at {whole[0].prefix}")
        return [part for linear in linears for part in self._projections(linear, with_bias=True)]

    def output(self, linear: Any) -> Any:
        """Of a layer whose result is summed over the ranks."""
        if self.ranks > 1 and (linear.tp_size != self.ranks or not getattr(linear, "input_is_parallel", 0)):
            raise Error(f"expected inputs that are split over the ranks, found all at {linear.prefix}")
        (only,) = self._projections(linear, with_bias=self._rank == 0)
        return only

    def _projections(self, linear: Any, with_bias: bool) -> list[Projection]:
        bias = None if linear.bias is None else self.tensor(linear.bias)
        if isinstance(linear.quant_method, LinearMethod):
            self.tensor(linear.weight)
            return linear.quant_method.shard.projections(with_bias)
        return [Projection.dense(self.plain(linear), bias if with_bias else None)]

    def attention(self, module: Any, **fields: Any) -> Attention:
        layer, own = module.attn, module._modules
        self._check_attention(layer)
        if target := layer.kv_sharing_target_layer_name:
            cache = [earlier.layer_name for earlier in self.attention_layers].index(target)
        else:
            cache = len(self.attention_layers)
            self.attention_layers.append(layer)
        if (rotary := own.get("rotary_emb", self._shared_rotary)) not in self.rotaries:
            self.rotaries.append(rotary)
        return Attention(
            qkv=self.inputs(
                *(own[name] for name in ("qkv_proj", "q_proj", "k_proj", "v_proj") if name in own)
            ),
            out=self.output(module.o_proj),
            heads=layer.num_heads,
            kv_heads=layer.num_kv_heads,
            head_dim=layer.head_size,
            cache=cache,
            kind=str(self.rotaries.index(rotary)),
            query_norm=self.norm(own["q_norm"]) if "q_norm" in own else None,
            key_norm=self.norm(own["k_norm"]) if "k_norm" in own else None,
            source="cached" if target else "both",
            scale=layer.impl.scale,
            window=layer.sliding_window or 0,
            **fields,
        )

    def _check_attention(self, layer: Any) -> None:
        if type(layer) is not TheirAttention or layer.attn_type != "decoder":
            raise Error(f"expected plain causal attention, found {type(layer).__name__}")
        if (backend := layer.attn_backend.get_name()) not in _BACKENDS:
            raise Error(f"expected the attention backend {' or '.join(_BACKENDS[:2])}, found {backend}")
        if layer.kv_cache_torch_dtype != self._dtype:
            raise Error(f"expected a KV cache in the model's type, found {layer.kv_cache_dtype}")
        impl = getattr(layer.impl, "general_impl", layer.impl)
        if impl.logits_soft_cap or impl.alibi_slopes is not None:
            raise Error("expected scores without a cap or ALiBi, found one of them")

    def delta(self, net: Any) -> GatedDelta:
        if (net.activation, net.norm.activation, getattr(net, "beta_scale", 1)) != ("silu", "silu", 1):
            raise Error("expected a gated delta net with SiLU and a beta below 1, found another")
        self.delta_layers.append(net)
        return GatedDelta(
            inputs=self.inputs(net.in_proj_qkvz, net.in_proj_ba),
            out=self.output(net.out_proj),
            key_heads=net.num_k_heads // self.ranks,
            value_heads=net.num_v_heads // self.ranks,
            key_dim=net.head_k_dim,
            value_dim=net.head_v_dim,
            grouped=net.gqa_interleaved_layout,
            convolution=self.tensor(net.conv1d.weight),
            log_rates=self.tensor(net.A_log),
            time_bias=self.tensor(net.dt_bias),
            norm=Norm(self.tensor(net.norm.weight), net.norm.eps),
            cache=len(self.delta_layers) - 1,
        )

    def mlp(self, module: Any) -> Mlp:
        if (function := function_of(module)) is None:
            raise Error(
                f"expected an MLP with SiLU or GELU-tanh that nybble knows, found {type(module).__name__}"
            )
        return Mlp(
            gate_up=self.inputs(module.gate_up_proj), down=self.output(module.down_proj), function=function
        )

    def router(self, gate: Any, runner: Any) -> Router:
        layer = runner.routed_experts
        if layer.custom_routing_function or layer.scoring_func not in ("softmax", "sigmoid"):
            raise Error(f"expected a router with softmax or sigmoid, found {layer.scoring_func}")
        if layer.use_grouped_topk and layer.topk_group != layer.num_expert_group:
            found = f"{layer.topk_group} of {layer.num_expert_group} chosen"
            raise Error(f"expected a router without groups, found {found}")
        return Router(
            weight=self.plain(gate),
            bias=None if gate.bias is None else self.tensor(gate.bias),
            choices=runner.moe_config.experts_per_token,
            sigmoid=layer.scoring_func == "sigmoid",
            renormalises=layer.renormalize,
        )

    def moe(
        self, runner: Any, router: Router, shared: SharedExpert | None = None, post_norm: Norm | None = None
    ) -> Moe:
        method = runner.routed_experts.quant_method
        if not isinstance(method, ExpertsMethod):
            raise Error(f"expected packed experts, found plain ones at {runner.layer_name}")
        return Moe(router=router, experts=method.experts, shared=shared, post_norm=post_norm)
