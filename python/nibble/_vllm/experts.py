"""Mixtures of experts: what every checkpoint's have in common, once they are packed."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_roundup_layer_hidden_size
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig

from .._binding.moe import MoE
from .._binding.planning import Options
from .context import Context
from .linear import aligned
from .packer import Packer, about, keep

_ACTIVATIONS = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh"}
_SCORINGS = {
    "Default": "softmax_before",
    "Renormalize": "softmax_after",
    "RenormalizeNaive": "softmax_after",
}
# Those that hand over a row for each token. The others hand over a batch for each expert.
_ALL_TO_ALL = "allgather_reducescatter", "deepep_high_throughput"


def obstacle_to(context: Context, layer: Any, is_gpt_oss: bool) -> str | None:
    """What keeps a vLLM layer of experts off Nibble."""
    moe, lora = layer.moe_config, context.engine.lora_config
    parallel = moe.moe_parallel_config
    if moe.activation.value not in (["swigluoai"] if is_gpt_oss else _ACTIVATIONS):
        return f"experts with the activation {moe.activation.value} in this layout"
    if layer.swiglu_alpha is not None or layer.swiglu_beta is not None:
        return "experts with swiglu_alpha or swiglu_beta"
    if moe.has_bias and not is_gpt_oss:
        return "experts with biases, other than GPT-OSS's in MXFP4"
    if parallel.use_all2all_kernels and parallel.all2all_backend not in _ALL_TO_ALL:
        return f"--all2all-backend {parallel.all2all_backend}; it takes {', '.join(_ALL_TO_ALL)}"
    if maybe_roundup_layer_hidden_size(moe.hidden_dim, moe.in_dtype, parallel) != moe.hidden_dim:
        return f"--all2all-backend {parallel.all2all_backend} with a hidden size that it pads"
    if lora and {"experts", layer.layer_name} & set(lora.target_modules or ["experts"]):
        return "LoRA on experts; name only dense layers in --lora-target-modules"
    return None


class ExpertsMethod(FusedMoEMethodBase):
    """A subclass fills the packers, and any biases, from the tensors of its kind of checkpoint."""

    def __init__(self, context: Context, layer: Any, gate_up: Packer, down: Packer) -> None:
        super().__init__(layer.moe_config)
        self._context, self._prefix = context, layer.layer_name
        self.gate_up, self.down = gate_up, down
        self.biases: dict[str, Tensor] = {}  # by their arguments' names
        self._scoring = _scoring_of(context, layer)
        self._op: MoE | None = None

    def require_all_loaded(self) -> None:
        raise NotImplementedError

    @property
    def is_monolithic(self) -> bool:
        """Whether Nibble routes from the logits itself, which saves a kernel."""
        return self._scoring is not None

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """vLLM moves activations as they are, and Nibble quantises them."""
        return FusedMoEQuantConfig.make()

    def process_weights_after_loading(self, layer: Any) -> None:
        self._context.readers.finish()
        with about(self._prefix):
            self.require_all_loaded()
            for name, packer in (("gate_up", self.gate_up), ("down", self.down)):
                keep(layer, f"nibble_{name}", packer.finished().memory)
                keep(layer, f"nibble_{name}_input_scale", packer.input_scale)
            self._op = self._op or self._prepare(layer)
        for name, bias in self.biases.items():
            keep(layer, f"nibble_{name}", bias)
        self._context.finish()

    def _prepare(self, layer: Any) -> MoE:
        activation = _ACTIVATIONS.get(self.moe.activation.value, "swiglu_clamped")
        own = Options(activation=activation, activation_limit=layer.swiglu_limit or 0)
        if is_modular := self.moe.moe_parallel_config.use_all2all_kernels:
            from .modular import kernel_of

            self.moe_quant_config = self.get_fused_moe_quant_config(layer)
            self.moe_kernel = kernel_of(self.moe, self.moe_quant_config, self.run)
        return MoE(
            self.gate_up.finished(),
            self.down.finished(),
            self.moe.experts_per_token,
            scoring=self._scoring or "softmax_after",
            weights_on_input=layer.apply_router_weight_on_input and not is_modular,
            **self._context.options | own,
        )

    def run(self, x: Tensor, **arguments: Any) -> Tensor:
        assert self._op is not None
        moe = self.moe
        slots = x.shape[0] * moe.experts_per_token
        return self._op(
            x.contiguous() if torch.compiler.is_compiling() else aligned(x),
            tensor_scale=self.gate_up.input_scale,
            down_tensor_scale=self.down.input_scale,
            expected_m=-(-slots * moe.num_local_experts // moe.num_experts) if moe.use_ep else 0,
            **(self.biases | arguments),
        )

    def apply_monolithic(self, layer: Any, x: Tensor, router_logits: Tensor, **_: Any) -> Tensor:
        return self.run(x, logits=router_logits.contiguous(), expert_map=layer.expert_map)

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any
    ) -> Tensor:
        ids, weights = topk_ids.contiguous(), topk_weights.float().contiguous()
        if self.moe_kernel is None:
            return self.run(x, ids=ids, router_weights=weights, expert_map=layer.expert_map)
        by_expert = layer.nibble_gate_up.view(self.moe.num_local_experts, -1, 1)
        y: Tensor = self.moe_kernel.apply(
            hidden_states=x,
            w1=by_expert,  # vLLM reads only the number of experts from these
            w2=by_expert,
            topk_weights=weights,
            topk_ids=ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            **shared,
        )
        return y


def _scoring_of(context: Context, layer: Any) -> str | None:
    """None unless vLLM's router is a plain softmax, whose choices nothing else needs."""
    outputs = getattr(context.engine, "aux_output_config", context.engine.model_config)  # it moved
    is_special = (
        layer.use_grouped_topk
        or layer.custom_routing_function is not None
        or layer.e_score_correction_bias is not None
        or layer.routed_scaling_factor != 1
        or layer.moe_config.moe_parallel_config.use_all2all_kernels
        or outputs.enable_return_routed_experts
    )
    return None if is_special else _SCORINGS.get(layer.moe_config.routing_method.name)
