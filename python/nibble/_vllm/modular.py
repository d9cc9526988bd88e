"""Data-parallel experts: vLLM exchanges the tokens, and Nibble runs this rank's experts on them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP


def kernel_of(moe: Any, quant_config: Any, run: Callable[..., Tensor]) -> Any:
    exchange = maybe_make_prepare_finalize(moe, quant_config, allow_new_interface=True)
    return modular_kernel.FusedMoEKernel(exchange, Experts(moe, quant_config, run))


def _always(*_: Any) -> bool:
    return True


class Experts(modular_kernel.FusedMoEExpertsModular):
    expects_unquantized_inputs = True

    # vLLM asks these only when it chooses among kernels of its own.
    _supports_current_device = _supports_no_act_and_mul = staticmethod(_always)
    _supports_quant_scheme = _supports_activation = staticmethod(_always)
    _supports_parallel_config = staticmethod(_always)

    def __init__(self, moe: Any, quant_config: Any, run: Callable[..., Tensor]) -> None:
        super().__init__(moe, quant_config)
        self._run = run

    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.Standard

    def finalize_weight_and_reduce_impl(self) -> Any:
        """Nibble has weighted and summed each token's slots."""
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any, **__: Any) -> Any:
        """Two workspaces that Nibble does without, and the output."""
        return (0,), (0,), (M, K)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        """Router weights that go on the input were applied before the exchange."""
        weights = None if apply_router_weight_on_input else topk_weights
        self._run(
            hidden_states, ids=topk_ids, router_weights=weights, expert_map=expert_map, out=output
        )
