"""PyTorch modules over packed weights, which are constants."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Self, Unpack

import torch
import torch.distributed as dist
from torch import Tensor

from .._binding import moe
from .._binding.calls import traced
from .._binding.encoding import Encoding
from .._binding.library import Error, Status
from .._binding.matrix import Matrix
from .._binding.op import prepare
from .._binding.planning import Options, Problem
from .._binding.shards import stack, take
from .._binding.storage import to_tensors
from .._binding.tensors import (
    FLOAT_TYPES,
    dtype_named,
    float_format,
    is_traced,
    resolve,
    sixteen_bit_type,
    target_of,
)
from .._binding.weights import Weights, pack
from . import custom_ops, gradients
from .inputs import autocast, is_autocasting, is_direct, on_dense
from .packed_weight import PackedWeight, refuse_write
from .saved import Reader, quantize_weights

__all__ = ["Linear", "MoE"]

_Entries = Iterator[tuple[str, Tensor]]


class _Packed(torch.nn.Module):
    """Packed memory is particular to a device and an activation format, and an operation holds its
    address. So moving, casting and copying a module unpack it, pack it and prepare it again.
    """

    def __init__(
        self,
        weights: dict[str, Weights],
        biases: dict[str, Tensor | None],
        constants: dict[str, Tensor | None],
        dtype: torch.dtype | None,
        group: "dist.ProcessGroup | None",
        options: Options,
    ) -> None:
        torch.nn.Module.__init__(self)
        if "out_type" in options:
            raise Error("out_type has no place in a module, whose output is of its dtype")
        acts = _acts(next(iter(weights.values())).problem).format
        self.dtype = dtype or (torch.float16 if acts == "f16" else torch.bfloat16)
        _check_dtype(self.dtype)
        self.group, self.options = group, options
        self.adds_bias = group is None or dist.get_rank(group) == 0
        for name, bias in biases.items():
            parameter = None if bias is None else torch.nn.Parameter(bias, requires_grad=False)
            self.register_parameter(name, parameter)
        self.constants = constants  # not buffers, which a cast would round
        self._install(weights)

    def _install(self, weights: dict[str, Weights]) -> None:
        # Partial sums stay in FP32 until every rank's is added.
        dtype = self.dtype if self.group is None else torch.float32
        self._prepare(weights, dtype)
        self.weights = weights
        first = next(iter(weights.values()))
        self._device_type, acts = first.device.type, _acts(first.problem)
        self._input_dtype = sixteen_bit_type(acts) if acts.format in FLOAT_TYPES else self.dtype
        for name, packed in weights.items():
            self.register_buffer(f"packed_{name}", packed.memory, persistent=False)

    def _prepare(self, weights: dict[str, Weights], out_dtype: torch.dtype) -> None:
        raise NotImplementedError

    def _forward(self, x: Any, residual: Any, *routing: Any) -> Tensor:
        raise NotImplementedError

    def _entries(self) -> _Entries:
        raise NotImplementedError

    def _read(self, source: Reader) -> Iterator[Callable[[], object]]:
        """Checks entries, and gives the steps that store them."""
        raise NotImplementedError

    def _summed(self, y: Tensor, residual: Tensor | None) -> Tensor:
        dist.all_reduce(y, group=self.group)
        return (y if residual is None else y + residual).to(self.dtype)

    def _under_autocast(self, x: Any, residual: Tensor | None, *routing: Any) -> Tensor:
        """The product is in the module's type, and the result in the autocast's. A residual may
        then be of a wider one, so PyTorch adds it.
        """
        y = self._forward(autocast(x, self._input_dtype), None, *routing)
        y = y.to(torch.get_autocast_dtype(self._device_type))
        return y if residual is None else y + residual

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        here = next(iter(self.weights.values())).device
        probe = fn(torch.empty(1, dtype=self.dtype, device=here))
        device, dtype = resolve(probe.device), probe.dtype
        if (device, dtype) == (here, self.dtype):
            if probe.is_cpu and probe.is_shared():
                for parameter in self.parameters():
                    parameter.share_memory_()
            return self
        _check_dtype(dtype)
        weights = {name: _converted(old, device, dtype) for name, old in self.weights.items()}
        previous, self.dtype = self.dtype, dtype
        try:
            self._install(weights)
        except Error:
            self.dtype = previous
            raise
        for parameter in self.parameters():
            parameter.data = fn(parameter.data)
            if parameter.grad is not None:
                parameter.grad.data = fn(parameter.grad.data)
        self.constants = {
            name: None if value is None else value.to(device)
            for name, value in self.constants.items()
        }
        return self

    def __getstate__(self) -> dict[str, Any]:
        unpacked = {
            name: (packed.problem, [packed.unpack(e) for e in range(packed.problem.experts)])
            for name, packed in self.weights.items()
        }
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        own = {f"packed_{name}" for name in self.weights}
        state.pop("_weight", None)
        buffers = {name: buffer for name, buffer in self._buffers.items() if name not in own}
        return state | {"weights": unpacked, "op": None, "_buffers": buffers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._install(
            {
                name: pack(matrices, problem.acts, halves=problem.halves)
                for name, (problem, matrices) in state["weights"].items()
            }
        )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, tensor in self._entries():
            destination[prefix + name] = tensor.detach()

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        used: set[str] = set()
        try:
            steps = list(self._read(Reader(state_dict, prefix, used)))
            with torch.no_grad():
                for step in steps:
                    step()
        except KeyError as missing:
            given = any(key.startswith(prefix) for key in state_dict)
            if given:  # part of a layer's tensors means nothing, even if `strict` is false
                error_msgs.append(f"{missing.args[0]} is missing, so its layer was not loaded")
            missing_keys.append(missing.args[0])
        except Error as error:
            hint = "; make the module with range=255" if error.status == Status.RANGE else ""
            error_msgs.append(f"{prefix.rstrip('.') or type(self).__name__}: {error}{hint}")
        else:
            unexpected_keys += [k for k in state_dict if k.startswith(prefix) and k not in used]


def _acts(problem: Problem) -> Encoding:
    return Encoding.of(problem.acts)


def _check_dtype(dtype: torch.dtype) -> None:
    if dtype not in (torch.bfloat16, torch.float16):
        raise Error(f"dtype is {dtype}; a packed module must be torch.bfloat16 or torch.float16")


def _converted(old: Weights, device: torch.device, dtype: torch.dtype) -> Weights:
    """16-bit activations follow `dtype`, and so do the 16-bit weights that go with them."""
    problem, format = old.problem, float_format("dtype", dtype)
    encoding, acts = Encoding.of(problem.weights), _acts(problem)
    if acts.format in FLOAT_TYPES:
        acts = Encoding(format)
        encoding = acts if encoding.format in FLOAT_TYPES else encoding
    changes: dict[str, Any] = {"target": target_of(device), "weights": encoding, "acts": acts}
    new = Weights(dataclasses.replace(problem, **changes), device)
    for expert in range(problem.experts):
        matrix = old.unpack(expert).to(device)
        if encoding.format in FLOAT_TYPES:
            data = matrix.data.to(dtype_named(FLOAT_TYPES[encoding.format]))
            matrix = matrix.replace(encoding=encoding, data=data)
        new.repack(matrix, expert)
    return new


def _describe(weights: Weights) -> str:
    return f"{weights.problem.weights} x {weights.problem.acts}"


def _copying(into: Tensor, source: Reader, name: str) -> Callable[[], object]:
    value = source.get(name, tuple(into.shape))
    return lambda: into.copy_(value)


def _repacking(weights: Weights, matrix: Matrix, expert: int) -> Callable[[], object]:
    return lambda: weights.repack(matrix.to(weights.device), expert)


def _read_matrix(source: Reader, weights: Weights, rows: int) -> Matrix:
    problem = weights.problem
    return source.matrix(Encoding.of(problem.weights), rows, problem.k, weights.device)


def _scale_steps(scale: Tensor | None, sources: list[Reader]) -> Iterator[Callable[[], object]]:
    """The largest of the experts' static scales clips none of them."""
    if scale is not None:
        values = [source.get("input_scale", (), (1,)).reshape(1) for source in sources]
        yield lambda: scale.copy_(torch.stack(values).amax(0))


class Linear(_Packed, torch.nn.Linear):
    """y = x @ W.T + bias, for x of shape [..., K] and of type `dtype`.

    `input_scale` is the static scale against which x is quantised. With a process `group`, each
    rank has a share of K, the ranks' outputs are added, and only the first adds its bias.

    It is a torch.nn.Linear, so that PEFT adapts it. Its `weight` is a read-only view.
    """

    bias: Any

    def __init__(
        self,
        weights: Weights,
        bias: Tensor | None = None,
        *,
        input_scale: Tensor | None = None,
        dtype: torch.dtype | None = None,
        group: "dist.ProcessGroup | None" = None,
        **options: Unpack[Options],
    ) -> None:
        problem = weights.problem
        if problem.experts != 1:
            raise Error(f"weights has {problem.experts} experts; a Linear has one")
        if bias is not None and bias.shape == (1, problem.n):
            bias = bias[0]
        constants = {"input_scale": input_scale}
        super().__init__({"weight": weights}, {"bias": bias}, constants, dtype, group, options)
        self.in_features, self.out_features = problem.k, self.op.out_cols

    @classmethod
    def from_float(
        cls,
        linear: torch.nn.Linear,
        weights: Encoding | str,
        acts: Encoding | str | None = None,
        **options: Unpack[Options],
    ) -> Self:
        """Quantises a BF16 or F16 layer. `acts` defaults to the layer's own type."""
        weight = linear.weight.detach()
        _check_dtype(weight.dtype)
        matrix = quantize_weights(weight, weights, weight.device)
        packed = pack(matrix, acts or float_format("linear", weight.dtype))
        bias = None if linear.bias is None else linear.bias.detach().clone()
        return cls(packed, bias, dtype=weight.dtype, **options)

    @property
    def weight(self) -> PackedWeight:  # type: ignore[override]
        return self._weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif value is not self.weight:  # PEFT gives a layer its own weight back
            refuse_write()

    def _prepare(self, weights: dict[str, Weights], out_dtype: torch.dtype) -> None:
        self.op = prepare(weights["weight"], out_dtype, **self.options)
        self._weight = PackedWeight(weights["weight"], self.dtype)

    def forward(  # type: ignore[override]
        self,
        x: Tensor | None = None,
        *,
        residual: Tensor | None = None,
        input: Tensor | None = None,
    ) -> Tensor:
        """`residual` is added before y is rounded. `input` is torch.nn.Linear's name for x."""
        x = input if x is None else x
        if not is_traced(x) and self.group is None and not is_autocasting():
            scale, bias = self.constants["input_scale"], self._parameters["bias"]
            arrays = x, scale, bias, None, None, None, residual, None, None
            try:
                if (y := self.op._again(arrays, 0)) is not None:
                    return y
            except Error:  # such as a GPU's, for a row that is not aligned
                pass
        if torch.is_autocast_enabled(self._device_type):
            return self._under_autocast(x, residual)
        return self._forward(x, residual)

    def _forward(self, x: Any, residual: Any, *_: Any) -> Tensor:
        bias = self._parameters["bias"] if self.adds_bias else None  # self.bias is far slower
        scale, fused = self.constants["input_scale"], residual if self.group is None else None
        if is_direct(x, bias, scale, residual):
            try:
                op = self.op if fused is None or self.op.adds_residual else self.op._with_residual
                y = op._run((x.contiguous(), scale, bias, None, None, None, fused, None, None), 0)
            except (Error, RuntimeError):
                pass  # the slower way takes more, and refuses the rest likewise
            else:
                return y if self.group is None else self._summed(y, residual)
        return on_dense(lambda x, residual: self._dispatched(x, bias, scale, residual), x, residual)

    def _dispatched(self, x: Tensor, bias: Any, scale: Any, residual: Any) -> Tensor:
        op = self.op
        if self.group is not None:
            # This rank's gradient would be right, but nothing sums them in the layers before it.
            y = custom_ops.dense_matmul(op.key, op.weights._memory, x, bias, scale, None)
            y, name = self._summed(y, residual), "a Linear with a process group"
        elif self.options.get("activation") or (scale is not None and scale.requires_grad):
            y = custom_ops.dense_matmul(op.key, op.weights._memory, x, bias, scale, residual)
            name = "a Linear with an activation, or with an input_scale to learn,"
        else:
            return gradients.linear(op, x, bias, scale, residual)
        return traced.without_gradient(name, y, x, bias, scale, residual)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, {_describe(self.op.weights)}"

    def _entries(self) -> _Entries:
        yield from to_tensors(self.op.weights.unpack()).items()
        if self.bias is not None:
            yield "bias", self.bias
        if (scale := self.constants["input_scale"]) is not None:
            yield "input_scale", scale[0]

    def _read(self, source: Reader) -> Iterator[Callable[[], object]]:
        weights = self.op.weights
        yield _repacking(weights, _read_matrix(source, weights, weights.problem.n), 0)
        if self.bias is not None:
            yield _copying(self.bias, source, "bias")
        yield from _scale_steps(self.constants["input_scale"], [source])


class MoE(_Packed):
    """nibble.MoE with its biases, static scales and expert map, for x of shape [..., hidden].

    With a process `group`, the ranks' outputs are added. Each rank has some of the experts if there
    is an `expert_map`. Otherwise it has a share of every expert, and only the first adds down_bias.
    """

    gate_up_bias: Tensor | None
    down_bias: Tensor | None

    def __init__(
        self,
        gate_up: Weights,
        down: Weights,
        top_k: int,
        *,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        input_scale: Tensor | None = None,
        down_input_scale: Tensor | None = None,
        expert_map: Tensor | None = None,
        scoring: str = "softmax_after",
        weights_on_input: bool = False,
        dtype: torch.dtype | None = None,
        group: "dist.ProcessGroup | None" = None,
        **options: Unpack[Options],
    ) -> None:
        self.top_k, self.scoring, self.weights_on_input = top_k, scoring, weights_on_input
        biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
        constants = {"gate_up": input_scale, "down": down_input_scale, "expert_map": expert_map}
        weights = {"gate_up": gate_up, "down": down}
        super().__init__(weights, biases, constants, dtype, group, options)
        self.adds_bias |= expert_map is not None

    def _prepare(self, weights: dict[str, Weights], out_dtype: torch.dtype) -> None:
        self.op = moe.MoE(
            weights["gate_up"],
            weights["down"],
            self.top_k,
            scoring=self.scoring,
            weights_on_input=self.weights_on_input,
            out_dtype=out_dtype,
            **self.options,
        )

    def forward(
        self,
        x: Tensor,
        ids: Tensor | None = None,
        router_weights: Tensor | None = None,
        *,
        logits: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Give `ids` and `router_weights`, both [..., top_k], or else `logits` [..., experts]."""
        if router_weights is not None and router_weights.dtype != torch.float32:
            router_weights = router_weights.float()
        if not is_traced(x) and self.group is None and not is_autocasting():
            arrays = self._arrays(x, residual, ids, router_weights, logits)
            try:
                if (y := self.op._again(arrays, 0)) is not None:
                    return y
            except Error:  # as in Linear
                pass
        if torch.is_autocast_enabled(self._device_type):
            return self._under_autocast(x, residual, ids, router_weights, logits)
        return self._forward(x, residual, ids, router_weights, logits)

    def _forward(self, x: Any, residual: Any, *routing: Any) -> Tensor:
        if is_direct(x, residual, *routing, *self._parameters.values()):
            try:
                y = self.op._run(self._flat_arrays(x, residual, *routing), 0)
            except (Error, RuntimeError):
                pass
            else:
                return self._finished(y, x, residual)
        return on_dense(self._dispatched, x, residual, *routing)

    def _dispatched(self, x: Tensor, residual: Any, *routing: Any) -> Tensor:
        *inputs, fused, _, _ = self._flat_arrays(x, residual, *routing)
        y = self._finished(custom_ops.moe(self.op, *inputs, 0, fused), x, residual)
        return traced.without_gradient("nibble.nn.MoE", y, *inputs, residual)

    def _flat_arrays(self, x: Tensor, residual: Any, *routing: Any) -> tuple[Any, ...]:
        if residual is not None and residual.shape[:-1] != x.shape[:-1]:
            raise Error(f"residual has shape {tuple(residual.shape)}; x has {tuple(x.shape)}")
        given = x, residual if self.group is None else None, *routing
        return self._arrays(*[None if array is None else _rows(array) for array in given])

    def _arrays(
        self, x: Any, residual: Any, ids: Any, weights: Any, logits: Any
    ) -> tuple[Any, ...]:
        """Of a call of nibble.MoE."""
        biases, constants = self._parameters, self.constants
        return (
            x,
            constants["gate_up"],
            ids,
            weights,
            logits,
            constants["expert_map"],
            biases["gate_up_bias"],
            biases["down_bias"] if self.adds_bias else None,
            constants["down"],
            residual,
            None,
            None,
        )

    def _finished(self, y: Tensor, x: Tensor, residual: Tensor | None) -> Tensor:
        y = y if x.ndim == 2 else y.view(*x.shape[:-1], y.shape[1])
        return y if self.group is None else self._summed(y, residual)

    def extra_repr(self) -> str:
        down = self.op.down.problem
        sizes = f"experts={down.experts}, top_k={self.top_k}, hidden={down.n}, width={down.k}"
        return f"{sizes}, {_describe(self.op.gate_up)}"

    def _parts(self) -> Iterator[tuple[str, Weights, Tensor | None, dict[str, slice]]]:
        """Each multiplication, with the rows of it that a checkpoint keeps under each name."""
        problem, half = self.op.gate_up.problem, self.op.gate_up.problem.n // 2
        rows = {
            None: {"up_proj": slice(None)},
            "split": {"gate_proj": slice(half), "up_proj": slice(half, None)},
            "interleaved": {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)},
        }[problem.halves]
        yield "gate_up", self.op.gate_up, self.gate_up_bias, rows
        yield "down", self.op.down, self.down_bias, {"down_proj": slice(None)}

    def is_like_gpt_oss(self) -> bool:
        formats = {Encoding.of(packed.problem.weights).format for packed in self.weights.values()}
        return formats == {"mxfp4"} and self.op.gate_up.problem.halves == "interleaved"

    def _entries(self) -> _Entries:
        for part, weights, bias, names in self._parts():
            matrices = map(weights.unpack, range(weights.problem.experts))
            if self.is_like_gpt_oss():
                yield from _gpt_oss_entries(f"{part}_proj_", list(map(to_tensors, matrices)), bias)
                continue
            for expert, matrix in enumerate(matrices):
                for name, rows in names.items():
                    tensors = to_tensors(take(matrix, rows))
                    if bias is not None:
                        tensors["bias"] = bias[expert, rows].clone()
                    if (scale := self.constants[part]) is not None:
                        tensors["input_scale"] = scale[0].clone()
                    for key, tensor in tensors.items():
                        yield f"{expert}.{name}.{key}", tensor

    def _read(self, source: Reader) -> Iterator[Callable[[], object]]:
        for part, weights, bias, names in self._parts():
            problem = weights.problem
            if self.is_like_gpt_oss():
                yield from _gpt_oss_steps(source.under(f"{part}_proj_"), weights, bias)
                continue
            sources = []
            for expert in range(problem.experts):
                halves = [source.under(f"{expert}.{name}.") for name in names]
                matrices = [_read_matrix(h, weights, problem.n // len(names)) for h in halves]
                whole = stack(matrices, weights.device, problem.halves == "interleaved")
                yield _repacking(weights, whole, expert)
                if bias is not None:
                    for half, rows in zip(halves, names.values(), strict=True):
                        yield _copying(bias[expert, rows], half, "bias")
                sources += halves
            yield from _scale_steps(self.constants[part], sources)


def _rows(tensor: Tensor) -> Tensor:
    return (tensor if tensor.ndim == 2 else tensor[None, None].flatten(0, -2)).contiguous()


def _gpt_oss_entries(
    prefix: str, experts: list[dict[str, Tensor]], bias: Tensor | None
) -> _Entries:
    if any("weight_scale_2" in tensors for tensors in experts):
        raise Error(f"{prefix}blocks has row or tensor scales, which GPT-OSS's layout cannot hold")
    blocks = torch.stack([tensors["weight_packed"] for tensors in experts])
    yield prefix + "blocks", blocks.unflatten(2, (-1, 16))
    yield prefix + "scales", torch.stack([tensors["weight_scale"] for tensors in experts])
    if bias is not None:
        yield prefix + "bias", bias


def _gpt_oss_steps(
    source: Reader, weights: Weights, bias: Tensor | None
) -> Iterator[Callable[[], object]]:
    problem = weights.problem
    shape = problem.experts, problem.n, problem.k // 32
    blocks = source.get("blocks", (*shape, 16), dtype=torch.uint8)
    scales = source.get("scales", shape, dtype=torch.uint8)
    for expert in range(problem.experts):
        matrix = Matrix(Encoding("mxfp4"), blocks[expert].flatten(1), scales[expert])
        yield _repacking(weights, matrix, expert)
    if bias is not None:
        yield _copying(bias, source, "bias")
