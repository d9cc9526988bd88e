"""Derivatives: a linear layer has them, and whatever else is asked for one raises.

Packed weights are constants. Where a layer quantises its input, the rounding counts as the
identity, as in quantisation-aware training.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._binding.calls import any_registered, registered, traced
from .._binding.encoding import Encoding
from .._binding.library import Error, Status
from .._binding.matrix import Matrix, dequantize
from .._binding.op import Op, Prepared
from .._binding.tensors import is_compiling, sixteen_bit_type
from .custom_ops import define, dense_matmul, is_differentiated, library

# ---- Results without a gradient ----

# Quantised activations are integers, which autograd does not follow. This takes their place.
with torch.inference_mode(False):
    _QUANTISED_INPUT = torch.empty(0, device="cpu", requires_grad=True)


def _refusal(name: str) -> Error:
    advice = "detach its inputs, or call it under torch.no_grad()"
    return Error(f"{name} has no gradient; to treat it as a constant, {advice}", Status.UNSUPPORTED)


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, name: str, *inputs: Tensor) -> Tensor:
        ctx.label = name
        ctx.mark_dirty(y)
        return y

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise _refusal(ctx.label)

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> Any:
        raise _refusal(ctx.label)


def _refuse(grad: Tensor, name: str) -> Tensor:
    raise _refusal(name)


def _note_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.label, ctx.inputs = inputs[1], [(x.shape, x.device, x.dtype) for x in inputs[2]]


def _traced_backward(ctx: Any, grad: Tensor) -> Any:
    """The compiler runs this for every forward pass, so the error waits in an op."""
    never = torch.ops.nibble.refuse_gradient(grad, ctx.label)
    grads = [never.to(device, dtype).expand(shape) for shape, device, dtype in ctx.inputs]
    return None, None, grads


define("refuse_gradient(Tensor grad, str name) -> Tensor", _refuse, lambda y, _: y.new_empty(()))
define(
    "without_gradient(Tensor y, str name, Tensor[] inputs) -> Tensor",
    lambda y, *_: y.clone(),
    lambda y, *_: torch.empty_like(y),
    has_gradient=True,
)
torch.library.register_autograd(
    "nibble::without_gradient", _traced_backward, setup_context=_note_inputs, lib=library
)


def without_gradient(name: str, y: Any, *inputs: Any) -> Any:
    """`y`, which was computed from `inputs`, such that differentiating it raises."""
    if y is None or not is_differentiated(*inputs):
        return y
    if isinstance(y, (Matrix, Prepared)):
        if not is_compiling():  # a traced one was made so
            object.__setattr__(y, "requires_grad", True)
        return y
    if not isinstance(y, Tensor) or not y.is_floating_point():
        return y
    sources = [x for x in inputs if isinstance(x, Tensor) and x.is_floating_point()]
    if any(isinstance(x, (Matrix, Prepared)) and x.requires_grad for x in inputs):
        if forward_ad._current_level >= 0:
            raise _refusal(name)
        sources.append(_QUANTISED_INPUT)
    if is_compiling():
        return torch.ops.nibble.without_gradient(y, name, [x for x in sources if x.requires_grad])
    return _WithoutGradient.apply(y, name, *sources)  # type: ignore[no-untyped-call]


traced.without_gradient = without_gradient

# ---- A linear layer ----

_IDENTITY_ROWS = 2048


def weights_by_identity(op: Op) -> Tensor:
    """W, from multiplying the identity matrix. It needs no other kernel, and never leaves the
    device. Every activation format holds a row with a single 1, to within Y's own rounding.
    """
    problem = op.weights.problem
    step = min(op._arguments["options"].get("max_m") or _IDENTITY_ROWS, _IDENTITY_ROWS)
    dtype = sixteen_bit_type(Encoding.of(problem.acts))
    transposed = torch.empty(problem.k, problem.n, dtype=op.out_dtype, device=op.device)
    for start in range(0, problem.k, step):
        out = transposed[start : start + step]
        ones = torch.zeros(len(out), problem.k, dtype=dtype, device=op.device)
        ones.diagonal(start).fill_(1)
        op(ones, out=out)
    return transposed.T


def _unpacked(key: str, weights: Tensor, like: Tensor) -> Tensor:
    op = registered(key, weights)
    values = dequantize(op.weights.unpack()) if like.is_cpu else weights_by_identity(op)
    return values.to(like.dtype)


def _fake_unpacked(key: str, weights: Tensor, like: Tensor) -> Tensor:
    problem = any_registered(key).weights.problem
    if like.is_cpu:
        return like.new_empty((problem.n, problem.k))
    return like.new_empty((problem.k, problem.n)).T


# W [N, K] in the type of `like`. That is the incoming gradient, so that the compiler cannot decode
# every layer in the forward pass, and keep them all.
define("unpacked(str key, Tensor weights, Tensor like) -> Tensor", _unpacked, _fake_unpacked)
torch.library.register_vmap(
    "nibble::unpacked", lambda _, __, *given: (torch.ops.nibble.unpacked(*given), None), lib=library
)


class _Linear(torch.autograd.Function):
    """Saving the packed memory lets autograd notice a repack between the two passes."""

    @staticmethod
    def forward(
        x: Tensor, bias: Any, residual: Any, scale: Any, key: str, weights: Tensor, op: Op | None
    ) -> Tensor:
        return dense_matmul(key, weights, x, bias, scale, residual)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, bias, _, _, ctx.key, weights, ctx.op = inputs
        ctx.bias_shape = None if bias is None else bias.shape
        ctx.save_for_backward(weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        of_x = of_bias = None
        if ctx.needs_input_grad[0]:
            of_x = grad @ torch.ops.nibble.unpacked(ctx.key, ctx.saved_tensors[0], grad.detach())
        if ctx.needs_input_grad[1]:
            rows = grad.reshape(-1, grad.shape[-1])
            of_bias = rows.sum(0, dtype=torch.float32).view(ctx.bias_shape)
        return of_x, of_bias, grad if ctx.needs_input_grad[2] else None, None, None, None, None


class _EagerLinear(_Linear):
    """With the forward mode and vmap, which the compiler does not trace."""

    generate_vmap_rule = True

    @staticmethod
    def jvp(ctx: Any, of_x: Tensor, of_bias: Any, of_residual: Any, *_: Any) -> Tensor:
        of_y: Tensor = of_x @ torch.ops.nibble.unpacked(ctx.key, ctx.op.weights._memory, of_x).T
        of_y = of_y if of_bias is None else of_y + of_bias.flatten()
        return (of_y if of_residual is None else of_y + of_residual).to(ctx.op.out_dtype)


def linear(op: Op, x: Tensor, bias: Any, scale: Any, residual: Any) -> Tensor:
    """op(x), for a dense operation with no activation."""
    key, weights = op.key, op.weights._memory
    if not is_differentiated(x, bias, residual):
        return dense_matmul(key, weights, x, bias, scale, residual)
    function: Any = _Linear if is_compiling() else _EagerLinear
    if residual is x:  # the compiler takes no tensor twice
        residual = residual.view_as(residual)
    y: Tensor = function.apply(
        x, bias, residual, scale, key, weights, None if is_compiling() else op
    )
    return y
