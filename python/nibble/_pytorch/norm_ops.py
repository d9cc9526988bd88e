"""Norms, Sinkhorn steps and ggml's images as PyTorch custom ops, as in custom_ops.py."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._binding.calls import registered, traced
from .._binding.matrix import Matrix
from .._binding.norm import Norm, Normed, _Inputs, _Request
from .._binding.op import Prepared
from .._binding.tensors import dtype_named
from .custom_ops import define, empty_matrix, is_differentiated, matrix_fields

# `outputs` are names with spaces between them. The results follow Normed's order, and an image in
# standard form is several.
_NORM = (
    "norm(str key, str outputs, str scale_layout, SymInt top_k, Tensor residual, Tensor? x, "
    "Tensor? gates, Tensor? combination, Tensor? gate_scales, Tensor? gate_biases, "
    "Tensor? tensor_scale, Tensor? weight) -> Tensor[]"
)


def _norm(key: str, outputs: str, scale_layout: str, top_k: int, *inputs: Any) -> list[Tensor]:
    request = _Request(outputs.split(), scale_layout, top_k)
    *arrays, image = registered(key)._run(_Inputs(*inputs), request)
    if isinstance(image, Matrix):
        arrays += image.data, image.scales, image.row_scales
    else:
        arrays.append(image.data if isinstance(image, Prepared) else image)
    return [array for array in arrays if array is not None]


def _fake_norm(key: str, outputs: str, scale_layout: str, top_k: int, *flat: Any) -> list[Tensor]:
    norm, inputs, names = registered(key), _Inputs(*flat), outputs.split()
    residual, quantizer = inputs.residual, norm.quantizer
    results = [
        residual.new_empty(norm.mixed_shape(residual), dtype=dtype_named(norm.types[name]))
        for name in Normed._fields[:-1]
        if name in names
    ]
    if "image" not in names:
        return results
    rows, cols = norm.image_rows(residual), norm.image_cols
    if quantizer.consumer:
        size = quantizer.prepared_bound(quantizer.consumer.m_of(rows, top_k))
    elif quantizer.mmq:
        size = quantizer.mmq_size(rows, cols)
    else:
        has_scale = inputs.tensor_scale is not None
        return results + empty_matrix(quantizer, residual, rows, cols, has_scale, scale_layout)
    return [*results, residual.new_empty((size,), dtype=torch.uint8)]


def _fake_sinkhorn(key: str, logits: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    streams = registered(key).streams
    return logits.new_empty((*logits.shape[:-1], streams, streams))


def _fake_mmq(key: str, x: Tensor, banks: int) -> Tensor:
    quantizer = registered(key)
    size = quantizer.mmq_size(x.shape[0], int(quantizer.cols_of(x)))
    return x.new_empty((size,), dtype=torch.uint8)


define(_NORM, _norm, _fake_norm)
define(
    "sinkhorn(str key, Tensor logits, Tensor? scale, Tensor? bias) -> Tensor",
    lambda key, *arrays: registered(key)._run(*arrays),
    _fake_sinkhorn,
)
define(
    "quantize_mmq(str key, Tensor x, SymInt banks) -> Tensor",
    lambda key, x, banks: registered(key).mmq_image(x, banks=banks),
    _fake_mmq,
)


def norm(own: Norm, inputs: _Inputs, names: Sequence[str], layout: str, top_k: int) -> Normed:
    quantizer = own.quantizer
    if any(name not in Normed._fields for name in names) or ("image" in names and not quantizer):
        raise ValueError(f"outputs is {names}; this norm cannot write them all")
    arrays = torch.ops.nibble.norm(own.key, " ".join(names), layout, top_k, *inputs)
    floats = [name for name in Normed._fields[:-1] if name in names]
    results: dict[str, Any] = dict(zip(floats, arrays[: len(floats)], strict=True))
    if not quantizer or "image" not in names:
        return Normed(**results)
    image: Any = arrays[-1]
    requires_grad = is_differentiated(*inputs)
    if quantizer.consumer:
        rows = own.image_rows(inputs.residual)
        m = quantizer.consumer.m_of(rows, top_k)
        image = Prepared(quantizer.consumer, image, rows, m, requires_grad)
    elif not quantizer.mmq:
        fields = matrix_fields(quantizer.key, inputs.tensor_scale is not None)
        image = Matrix(
            quantizer.encoding,
            cols=own.image_cols,
            tensor_scales=inputs.tensor_scale,
            scale_layout=layout,
            requires_grad=requires_grad,
            **dict(zip(fields, arrays[len(floats) :], strict=True)),
        )
    return Normed(**results, image=image)


def sinkhorn(key: str, logits: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    combination: Tensor = torch.ops.nibble.sinkhorn(key, logits, scale, bias)
    return combination


def quantize_mmq(key: str, x: Tensor, banks: int) -> Tensor:
    image: Tensor = torch.ops.nibble.quantize_mmq(key, x, banks)
    return image


traced.norm, traced.sinkhorn, traced.quantize_mmq = norm, sinkhorn, quantize_mmq
