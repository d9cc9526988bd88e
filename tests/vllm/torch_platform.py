"""A platform on which vLLM's CUDA wheel runs with no GPU.

It is vLLM's own CPU platform, with the few compiled operations that it needs written in PyTorch.
It keeps the piecewise compilation that GPUs use.
"""

import importlib.metadata
import os

import torch
from vllm.platforms.cpu import CpuPlatform

IS_OLDEST = importlib.metadata.version("vllm") == "0.26.0"
BATCH_INVARIANCE = (
    "vllm.model_executor.layers.batch_invariant"
    if IS_OLDEST
    else "vllm.model_executor.determinism.batch_invariant"
)

libraries = {name: torch.library.Library(name, "FRAGMENT") for name in ("_C", "_moe_C")}


def operation(schema, library="_C"):
    def define(function):
        name = libraries[library].define(function.__name__ + schema)
        libraries[library].impl(name, function, "CompositeExplicitAutograd")

    return define


@operation("(int[] nodes) -> ()")
def init_cpu_memory_env(nodes):
    pass


@operation("(Tensor(a!) out, Tensor x) -> ()")
def silu_and_mul(out, x):
    gate, up = x.float().chunk(2, -1)
    out.copy_(torch.nn.functional.silu(gate) * up)


@operation("(Tensor starts, Tensor positions, Tensor table, Tensor(a!) slots, int size) -> ()")
def compute_slot_mapping_kernel_impl(starts, positions, table, slots, size):
    for request, rows in enumerate(requests_of(starts)):
        slots[rows] = table[request, positions[rows] // size] * size + positions[rows] % size


# Never called: vLLM's compiler passes only look for them in a graph.
for name in (
    "rotary_embedding",
    "rms_norm",
    "rms_norm_static_fp8_quant",
    "rms_norm_dynamic_per_token_quant",
    "fused_add_rms_norm",
    "fused_add_rms_norm_static_fp8_quant",
    "fused_qk_norm_rope",
    "silu_and_mul_quant",
):
    libraries["_C"].define(f"{name}(Tensor(a!) x) -> ()")


def requests_of(starts):
    return map(slice, starts.tolist(), starts.tolist()[1:])


def store_in_cache(key, value, key_cache, value_cache, slots, *_, **__):
    """A cache is [blocks, heads, tokens, width]."""
    size = key_cache.shape[2]
    key_cache[slots // size, :, slots % size] = key[: len(slots)]
    value_cache[slots // size, :, slots % size] = value[: len(slots)]


def attend(*, query, key_cache, value_cache, output, scale, sliding_window, s_aux, **batch):
    """`s_aux` holds GPT-OSS's sinks, which take a share of each softmax."""
    size, repeats = key_cache.shape[2], query.shape[1] // key_cache.shape[1]
    for request, rows in enumerate(requests_of(batch["query_start_loc"])):
        length, count = int(batch["seq_lens"][request]), rows.stop - rows.start
        places = torch.arange(length)
        blocks = batch["block_table"][request, places // size].long()
        keys, values = (
            cache[blocks, :, places % size].float().repeat_interleave(repeats, 1)
            for cache in (key_cache, value_cache)
        )
        age = places[length - count :, None] - places
        hidden = (age < 0) | (age >= (sliding_window if sliding_window > 0 else length))
        scores = torch.einsum("qhd,khd->hqk", query[rows].float(), keys) * scale
        scores = scores.masked_fill(hidden, -torch.inf)
        if s_aux is not None:
            scores = torch.cat([scores, s_aux.float()[:, None, None].expand(-1, count, 1)], -1)
        output[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :length], values)


def rotate(positions, query, key, head_size, cache, is_neox):
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding

    settings = head_size, cache.shape[-1], cache, is_neox
    rotated = RotaryEmbedding.forward_static(positions, query, key, *settings)
    query.copy_(rotated[0])
    key.copy_(rotated[1])


def route(weights, ids, _, logits, renormalize, *__):
    best = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(best.values / best.values.sum(-1, keepdim=True) if renormalize else best.values)
    ids.copy_(best.indices)


def mend_interpreter():
    """Triton's interpreter calls int() on arrays of one element, which NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    add_methods = interpreter._patch_lang_tensor

    def add_and_mend(tensor, scope):
        add_methods(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = add_and_mend


if os.environ.get("TRITON_INTERPRET"):
    mend_interpreter()


class TorchPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_device_communicator_cls(cls):
        return "torch_communicator.Communicator"

    @classmethod
    def get_attn_backend_cls(cls, *arguments, **named):
        from vllm import _custom_ops
        from vllm.v1.attention.backends.cpu_attn import ops
        from vllm.v1.worker import workspace

        if not workspace.is_workspace_manager_initialized():  # as a GPU's worker does
            workspace.init_workspace_manager(torch.device("cpu"))
        ops.cpu_attn_get_scheduler_metadata = lambda **_: None
        ops.cpu_attn_reshape_and_cache, ops.cpu_attention_with_kv_cache = store_in_cache, attend
        _custom_ops.rotary_embedding, _custom_ops.topk_softmax = rotate, route
        return super().get_attn_backend_cls(*arguments, **named)

    @classmethod
    def check_and_update_config(cls, config):
        if os.environ.get("VLLM_BATCH_INVARIANT"):  # the mode would install Triton kernels
            importlib.import_module(BATCH_INVARIANCE).enable_batch_invariant_mode = lambda: None
        mode = config.compilation_config.mode
        super().check_and_update_config(config)
        config.compilation_config.mode, config.compilation_config.compile_sizes = mode, []
