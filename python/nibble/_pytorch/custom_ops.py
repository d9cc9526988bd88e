"""Operations as PyTorch custom ops, which their calls become under torch.compile.

A custom op takes its operation's key, and quantised activations as their separate tensors. None
has a gradient of its own; see gradients.py.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._binding.addresses import require_memory
from .._binding.calls import any_registered, registered, traced
from .._binding.encoding import Encoding
from .._binding.library import Error
from .._binding.matrix import Matrix, block_arrays
from .._binding.op import Op
from .._binding.runs import Prepared, check_quantised_input
from .._binding.tensors import constant_when_compiling, dtype_named, require_device

# Unlike torch.library.custom_op's, these ops go through no Python but their own.
library = torch.library.Library("nibble", "DEF")

# `form` is a Matrix's scale layout, "prepared", or "" for a plain tensor. `size` is a Matrix's
# group, or the `m` that x was prepared for.
_INPUT = (
    "Tensor x, Tensor? scales, Tensor? row_scales, Tensor? tensor_scale, "
    "str form, str format, SymInt size, SymInt rows"
)
_INPUT_COUNT = _INPUT.count(",") + 1


def define(
    schema: str, real: Callable[..., Any], fake: Callable[..., Any], has_gradient: bool = False
) -> None:
    tags = torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides
    name = library.define(schema, tags=tags)
    library.impl(name, real, "CompositeExplicitAutograd")
    if not has_gradient:
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"nibble::{name}", fake, lib=library)


def is_differentiated(*arrays: Any) -> bool:
    """As the binding's, but the compiler can trace it, and it counts quantised activations."""
    wanted = [a.requires_grad for a in arrays if isinstance(a, (Tensor, Matrix, Prepared))]
    return any(wanted) and torch.is_grad_enabled() or forward_ad._current_level >= 0


def constant(number: Any) -> Any:
    """Its value, even where the compiler would keep it dynamic."""
    return torch.fx.experimental.symbolic_shapes.guard_scalar(number)


# ---- Multiplications ----


def _flatten(consumer: object, x: Any, tensor_scale: Tensor | None) -> tuple[Any, ...]:
    """As _INPUT."""
    if not isinstance(x, (Matrix, Prepared)):
        return x, None, None, tensor_scale, "", "", 0, x.shape[0] if x.ndim else 0
    check_quantised_input(consumer, x, tensor_scale)
    if isinstance(x, Prepared):
        return x.data, None, None, None, "prepared", "", x.m, x.rows
    tensors = x.data, x.scales, x.row_scales, x.tensor_scales
    return *tensors, x.scale_layout, x.encoding.format, x.encoding.group, x.rows


def _unflatten(consumer: Any, flat: tuple[Any, ...]) -> tuple[Any, Tensor | None]:
    """`x` and `tensor_scale`."""
    x, scales, row_scales, tensor_scale, form, format, size, rows = flat[:_INPUT_COUNT]
    if not form:
        return x, tensor_scale
    if form == "prepared":
        return Prepared(consumer, x, rows, size), None
    outer: dict[str, Any] = {"row_scales": row_scales, "tensor_scales": tensor_scale}
    return Matrix(Encoding(format, size), x, scales, scale_layout=form, **outer), None


def _run(key: str, weights: Tensor, *flat: Any) -> Any:
    """The dispatcher chose these tensors' places, so those that the library refuses are copied."""
    operation = registered(key, weights)
    try:
        return _run_flat(operation, flat)
    except Error:
        if not any(map(_is_awkward, flat)):
            raise
    flat = tuple(
        a.clone(memory_format=torch.contiguous_format) if _is_awkward(a) else a for a in flat
    )
    return _run_flat(operation, flat)


def _run_flat(operation: Any, flat: tuple[Any, ...]) -> Any:
    """The dispatcher leaves out a residual that is None."""
    *inputs, expected_m, residual = flat[_INPUT_COUNT:] + (None,) * isinstance(flat[-1], int)
    if residual is not None and isinstance(operation, Op) and not operation.adds_residual:
        operation = operation._with_residual
    arrays = *_unflatten(operation, flat), *inputs, residual, None, None
    return operation._run(arrays, expected_m)


def _is_awkward(array: object) -> bool:
    """A GPU reads rows in vectors of 16 bytes."""
    if not isinstance(array, Tensor):
        return False
    try:
        require_memory("array", array)
    except Error:  # no copy can mend it
        return False
    return not array.is_contiguous() or array.data_ptr() % 16 != 0


def _require_devices(op: Any, weights: Tensor, flat: tuple[Any, ...]) -> None:
    """A tensor on the meta device would otherwise get a fake result in a real call."""
    for argument, value in zip(op.default._schema.arguments[2:], flat, strict=False):
        if isinstance(value, Tensor):
            require_device(argument.name, value.device, weights.device)


def _fake_matmul(key: str, weights: Tensor, *flat: Any) -> Any:
    _require_devices(torch.ops.nibble.matmul, weights, flat)
    op, x, form, rows, routing = any_registered(key), flat[0], flat[4], flat[7], flat[10]
    if op.layout == "indexed" and routing is not None:
        rows = routing.numel()
    batch = x.shape[:-1] if op.layout == "dense" and not form else (rows,)
    return x.new_empty((*batch, op.out_cols), dtype=op.out_dtype)


def _fake_moe(key: str, weights: Tensor, *flat: Any) -> Any:
    _require_devices(torch.ops.nibble.moe, weights, flat)
    layer, x, rows = any_registered(key), flat[0], flat[7]
    return x.new_empty((rows, layer.out_cols), dtype=layer.out_dtype)


define(
    f"matmul(str key, Tensor weights, {_INPUT}, Tensor? bias, Tensor? row_weights, "
    "Tensor? routing, Tensor? expert_map, SymInt expected_m, Tensor? residual=None) -> Tensor",
    _run,
    _fake_matmul,
)
define(
    f"moe(str key, Tensor weights, {_INPUT}, Tensor? ids, Tensor? router_weights, Tensor? logits, "
    "Tensor? expert_map, Tensor? gate_up_bias, Tensor? down_bias, Tensor? down_tensor_scale, "
    "SymInt expected_m, Tensor? residual=None) -> Tensor",
    _run,
    _fake_moe,
)


def matmul(op: Op, x: Any, tensor_scale: Tensor | None, *rest: Any) -> Tensor:
    flat = _flatten(op, x, tensor_scale)
    y: Tensor = torch.ops.nibble.matmul(op.key, op.weights._memory, *flat, *rest)
    return y


def dense_matmul(
    key: str, weights: Tensor, x: Tensor, bias: Any, tensor_scale: Any, residual: Any
) -> Tensor:
    flat = _flatten(None, x, tensor_scale)
    y: Tensor = torch.ops.nibble.matmul(key, weights, *flat, bias, None, None, None, 0, residual)
    return y


def moe(layer: Any, x: Any, tensor_scale: Tensor | None, *rest: Any) -> Tensor:
    flat = _flatten(layer, x, tensor_scale)
    y: Tensor = torch.ops.nibble.moe(layer.key, layer.gate_up._memory, *flat, *rest)
    return y


# ---- Quantisers ----


@constant_when_compiling
def matrix_fields(key: str, has_tensor_scale: bool) -> tuple[str, ...]:
    """Of the Matrix that a quantiser writes."""
    quantizer = registered(key)
    names = tuple(block_arrays(quantizer.encoding, 1, 256, "row_major"))
    return names + ("row_scales",) * (quantizer.encoding.needs_outer_scale and not has_tensor_scale)


def _quantize(key: str, x: Tensor, tensor_scale: Tensor | None, scale_layout: str) -> list[Tensor]:
    matrix = registered(key)(x, tensor_scale=tensor_scale, scale_layout=scale_layout)
    return [a for a in (matrix.data, matrix.scales, matrix.row_scales) if a is not None]


def empty_matrix(
    quantizer: Any, like: Tensor, rows: int, cols: int, has_tensor_scale: bool, scale_layout: str
) -> list[Tensor]:
    """For a fake op, whose `rows` may be symbolic."""
    arrays = block_arrays(quantizer.encoding, rows, int(cols), scale_layout)
    results = [like.new_empty(a.shape, dtype=dtype_named(a.dtypes[0])) for a in arrays.values()]
    if quantizer.encoding.needs_outer_scale and not has_tensor_scale:
        results.append(like.new_empty((rows,), dtype=torch.float32))
    return results


def _fake_quantize(key: str, x: Tensor, tensor_scale: Tensor | None, layout: str) -> list[Tensor]:
    quantizer = registered(key)
    shape = x.shape[0], quantizer.cols_of(x)
    return empty_matrix(quantizer, x, *shape, tensor_scale is not None, layout)


def _empty_prepared(key: str, x: Tensor, tensor_scale: Tensor | None, top_k: int) -> Tensor:
    quantizer = registered(key)
    size = quantizer.prepared_bound(quantizer.consumer.m_of(x.shape[0], top_k))
    return x.new_empty((size,), dtype=torch.uint8)


def _quantize_prepared(key: str, x: Tensor, tensor_scale: Tensor | None, top_k: int) -> Tensor:
    out = _empty_prepared(key, x, tensor_scale, top_k)
    registered(key).prepared(x, top_k=top_k, tensor_scale=tensor_scale, out=out)
    return out


define(
    "quantize(str key, Tensor x, Tensor? tensor_scale, str scale_layout) -> Tensor[]",
    _quantize,
    _fake_quantize,
)
define(
    "quantize_prepared(str key, Tensor x, Tensor? tensor_scale, SymInt top_k) -> Tensor",
    _quantize_prepared,
    _empty_prepared,
)


def quantize(
    key: str, x: Tensor, tensor_scale: Tensor | None, to: Encoding, halves: object, layout: str
) -> Matrix:
    results = torch.ops.nibble.quantize(key, x, tensor_scale, layout)
    arrays = dict(zip(matrix_fields(key, tensor_scale is not None), results, strict=True))
    cols = x.shape[1] // 2 if halves else x.shape[1]
    arrays |= {"tensor_scales": tensor_scale, "requires_grad": is_differentiated(x, tensor_scale)}
    return Matrix(to, cols=cols, scale_layout=layout, **arrays)


def quantize_prepared(key: str, x: Tensor, tensor_scale: Tensor | None, top_k: int) -> Tensor:
    data: Tensor = torch.ops.nibble.quantize_prepared(key, x, tensor_scale, top_k)
    return data


traced.constant, traced.is_differentiated = constant, is_differentiated
traced.matmul, traced.moe = matmul, moe
traced.quantize, traced.quantize_prepared = quantize, quantize_prepared
