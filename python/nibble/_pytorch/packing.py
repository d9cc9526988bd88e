"""Plans which modules of a model are packed, and builds them one at a time."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .._binding import recipe
from .._binding.checkpoint import Layer, PackedLayer, pack_share
from .._binding.encoding import Encoding
from .._binding.library import Error
from .._binding.matrix import Matrix, dequantize
from .._binding.planning import Options, Problem, packed_size
from .._binding.shards import ALL, block_width, take
from .._binding.tensors import FLOAT_TYPES, float_format
from . import experts, nn
from .saved import largest_magnitude, quantize_weights
from .selection import Selection, Settings, is_linear, warn_of
from .sources import ExpertSources, Source, Sources, is_transposed


class Share(NamedTuple):
    """A rank's part of a layer. For experts, `cols` is down's, and gate-and-up has those rows."""

    rows: slice = ALL
    cols: slice = ALL
    experts: slice = ALL

    @property
    def is_summed(self) -> bool:
        return self.cols != ALL or self.experts != ALL


@dataclass(frozen=True)
class Block:
    """Experts that will be packed. Without `fused`, nn.MoE's arguments, they run one by one."""

    layout: experts.Layout
    sources: ExpertSources
    fused: tuple[int, Options] | None


class Packing:
    """`matrices` has every weight that could be packed, by its layer's or its stack's name, and
    `encodings` those of them that will be quantised.
    """

    def __init__(self, sources: Sources, settings: Settings, dtype: torch.dtype) -> None:
        self.sources, self.settings, self.dtype, self.model = (
            sources,
            settings,
            dtype,
            sources.model,
        )
        self.own_type = Encoding(float_format("dtype", dtype))
        self.selection = Selection(self.model, settings)
        self.matrices: dict[str, Source] = {}
        self.linears: list[str] = []
        self.blocks: dict[str, Block] = {}
        self._chosen: list[str] = []
        self._largest: dict[str, float] = {}
        found = {name: self._find(name, module) for name, module in self.model.named_modules()}
        self.encodings = self._encodings()
        for name, block in found.items():
            if block:
                self._plan_block(name, *block)
        self._check_choices()

    # ---- Planning ----

    def _find(
        self, name: str, module: torch.nn.Module
    ) -> tuple[experts.Layout, ExpertSources] | None:
        """Notes the module's matrices, and returns its experts if it has any."""
        selection = self.selection
        if is_linear(module):
            can_pack = selection.can_pack(f"{name}.weight".lstrip("."), self.dtype)
            if can_pack and (source := self.sources.linear(name, module)):
                self.linears.append(name)
                # Saved in 16 bits, a transposed layer could not be told from a packed one.
                is_apt = not is_transposed(module) or self.settings.weights not in FLOAT_TYPES
                self._note(name, source, is_apt and selection.quantizes(name))
        elif layout := experts.layout_of(module):
            can_pack = selection.can_pack(f"{name}.down_proj", self.dtype)
            if can_pack and (found := self.sources.experts(name, layout)):
                parts = dict(zip(layout.stacks, found.stacks, strict=False))
                for index, layers in enumerate(found.layers):
                    parts |= {f"{index}.{part}": source for part, source in layers.items()}
                chosen = selection.quantizes(name, "down_proj")
                for part, source in parts.items():
                    self._note(f"{name}.{part}", source, chosen)
                return layout, found
        elif self.settings.weights is not None:
            selection.warn_if_passed_over(name, module)
        return None

    def _note(self, name: str, source: Source, chosen: bool) -> None:
        self.matrices[name] = source
        if chosen and source.encoding is None:
            self._chosen.append(name)

    def _encodings(self) -> dict[str, Encoding]:
        encodings = {name: s.encoding for name, s in self.matrices.items() if s.encoding}
        if (weights := self.settings.weights) is None:
            return encodings
        wanted, widths = Encoding.of(weights), [self.matrices[n].shape[2] for n in self._chosen]
        if weights in ("int2", "int3", "int4"):
            wanted = Encoding(wanted.format, recipe.integer_group(widths), 1, self.own_type.format)
        for name, k in zip(self._chosen, widths, strict=True):
            try:
                wanted.bytes(1, k)
            except Error:
                warn_of(name, f"stays 16-bit: K = {k} is not a whole number of {wanted} blocks")
            else:
                encodings[name] = wanted
        return encodings

    def _plan_block(self, name: str, layout: experts.Layout, found: ExpertSources) -> None:
        module = self.model.get_submodule(name)
        top_k = experts.top_k_of(module, self.model.get_submodule(name.rpartition(".")[0]))
        reason = found.why_apart or experts.obstacle_to_fusing(module, layout)
        if self.settings.fuse_experts and not reason:
            if top_k and (activation := experts.activation_of(module, layout)):
                self.blocks[name] = Block(layout, found, (top_k, activation))
                return
            reason = "their activation is none of Nibble's" if top_k else "top_k is not stated"
        if found.must_pack or any(key.startswith(f"{name}.") for key in self.encodings):
            self.blocks[name] = Block(layout, found, None)
            if self.settings.fuse_experts:
                how = "as packed Linear layers, which is slower and cannot be in a CUDA graph"
                warn_of(name, f"are not fused, because {reason}. They run one by one, {how}")

    def _check_choices(self) -> None:
        """An option that does nothing is a mistake."""
        weights, acts, label = self.settings.weights, self.settings.acts, self.sources.label
        formats = {encoding.format for encoding in self.encodings.values()}
        if weights is not None and Encoding.of(weights).format not in formats:
            raise Error(f"weights is {weights}, but {label} has no layer to quantise")
        if acts is not None and not formats:
            raise Error(f"acts is given, but {label} is not quantised; give weights too")
        for format in acts if isinstance(acts, Mapping) else ():
            if format not in formats:
                raise Error(f"acts names {format}, but the weights are {', '.join(formats)}")

    def _acts(self, name: str) -> Encoding:
        encoding = self.encodings.get(name)
        acts = self.settings.acts if encoding else None
        if encoding and isinstance(acts, Mapping):
            acts = acts.get(encoding.format)
        return Encoding.of(acts) if isinstance(acts, Encoding | str) else self.own_type

    def modules(self, shares: Mapping[str, Share]) -> list[str]:
        """Those that `build` replaces. A partial sum needs FP32, even from 16-bit weights."""
        summed = {name for name, share in shares.items() if share.is_summed}
        linears = [name for name in self.linears if name in self.encodings or name in summed]
        return linears + list(self.blocks)

    def units(self, name: str) -> tuple[int, int]:
        """The rows and columns that a share of a matrix is a multiple of. 0 if it has no shares."""
        if name not in self.matrices:
            return 1, 1
        encoding = self.encodings.get(name, self.own_type)
        width = max(block_width(encoding), block_width(self._acts(name)))
        return max(encoding.group_rows, 1), 0 if encoding.column_order else width

    def bytes_of(self, module: str) -> int:
        """About what the whole of a packed module takes."""
        total = 0
        for name, source in self.matrices.items():
            if name == module or name.startswith(f"{module}."):
                count, n, k = source.shape
                encoding = self.encodings.get(name, self.own_type)
                total += packed_size(Problem("cpu", encoding, self._acts(name), n, k, count))
        return total

    # ---- Building ----

    def build(
        self,
        name: str,
        device: torch.device,
        share: Share,
        group: "dist.ProcessGroup | None" = None,
    ) -> Any:
        """What `install` puts in the module's place."""
        common: dict[str, Any] = {"dtype": self.dtype, **self.settings.options}
        common["group"] = group if share.is_summed else None
        try:
            if name not in self.blocks:
                return self._linear(name, self.matrices[name], device, share, common)
            if fused := self.blocks[name].fused:
                return self._fused(name, fused[0], device, share, common | fused[1])
            return self._apart(name, device, common)
        except Error as error:
            raise Error(f"{name}: {error}", error.status) from None

    def install(self, name: str, built: Any) -> None:
        """Under each of the module's names."""
        old = self.model.get_submodule(name)
        if not isinstance(built, torch.nn.Module):
            experts.install_apart(old, self.blocks[name].layout, built)
            return
        for parent in self.model.modules():
            for key, child in parent._modules.items():
                if child is old:
                    parent._modules[key] = built.train(old.training)

    def _shared_magnitude(self, name: str) -> float:
        """The largest weight among the layers that share an NVFP4 tensor scale with this one."""
        if name not in self._largest:
            family = [sibling for sibling in recipe.fused_with(name) if sibling in self._chosen]
            largest = 0.0
            for source in map(self.matrices.__getitem__, family if len(family) > 1 else ()):
                with source.open(0) as layer:
                    largest = max(largest, largest_magnitude(_values(layer.weights)))
                source.release()
            self._largest |= dict.fromkeys([name, *family], largest)
        return self._largest[name]

    def _quantised(self, name: str, matrix: Matrix, device: torch.device) -> Matrix:
        if matrix.encoding.format not in FLOAT_TYPES:
            return matrix
        encoding = self.encodings.get(name, self.own_type)
        largest = self._shared_magnitude(name) if encoding.format == "nvfp4" else 0
        return quantize_weights(
            _values(matrix), encoding, device, largest, self.settings.scale_search
        )

    @contextlib.contextmanager
    def _whole(self, name: str, source: Source, expert: int, device: Any) -> Iterator[Layer]:
        with source.open(expert) as layer:
            yield dataclasses.replace(layer, weights=self._quantised(name, layer.weights, device))

    def _pack(self, name: str, source: Source, device: torch.device, share: Share) -> PackedLayer:
        # An outer scale follows from the whole layer, or ranks would differ from one process.
        whole = self.encodings.get(name, self.own_type).needs_outer_scale
        acts = self._acts(name)
        packed = pack_share(
            (lambda expert: self._whole(name, source, expert, device)) if whole else source.open,
            range(source.shape[0])[share.experts],
            source.halves,
            share.rows,
            share.cols,
            device,
            acts,
            lambda matrix: self._quantised(name, matrix, device),
        )
        bias = None if packed.bias is None else packed.bias.to(self.dtype)
        source.release()
        static = packed.input_format == acts.format and not acts.group
        return PackedLayer(packed.weights, bias, packed.input_scale if static else None, None)

    def _linear(
        self, name: str, source: Source, device: torch.device, share: Share, common: dict[str, Any]
    ) -> nn.Linear:
        layer = self._pack(name, source, device, share)
        return nn.Linear(layer.weights, layer.bias, input_scale=layer.input_scale, **common)

    def _fused(
        self, name: str, top_k: int, device: torch.device, share: Share, common: dict[str, Any]
    ) -> nn.MoE:
        layout = self.blocks[name].layout
        cuts = Share(share.cols, ALL, share.experts), Share(ALL, share.cols, share.experts)
        gate_up, down = (
            self._pack(f"{name}.{stack}", self.matrices[f"{name}.{stack}"], device, cut)
            for stack, cut in zip(layout.stacks, cuts, strict=True)
        )
        expert_map = None
        if share.experts != ALL:
            local = torch.arange(layout.count, dtype=torch.int32) - share.experts.start
            local[(local < 0) | (local >= down.weights.problem.experts)] = -1
            expert_map = local.to(device)
        return nn.MoE(
            gate_up.weights,
            down.weights,
            top_k,
            gate_up_bias=gate_up.bias,
            down_bias=down.bias,
            input_scale=gate_up.input_scale,
            down_input_scale=down.input_scale,
            expert_map=expert_map,
            **common,
        )

    def _apart(
        self, name: str, device: torch.device, common: dict[str, Any]
    ) -> list[torch.nn.ModuleDict]:
        block = self.blocks[name]
        built = [torch.nn.ModuleDict() for _ in range(block.layout.count)]
        for index, layers in enumerate(block.sources.layers):
            for part, source in layers.items():
                key = f"{name}.{index}.{part}"
                built[index][part] = self._linear(key, source, device, Share(), common)
        for stack, source in zip(block.layout.stacks, block.sources.stacks, strict=False):
            key = f"{name}.{stack}"
            for index, expert in enumerate(built):
                with self._whole(key, source, index, device) as layer:
                    for part, rows in _rows_by_name(stack, source).items():
                        expert[part] = self._linear(
                            key, _rows(layer, rows), device, Share(), common
                        )
            source.release()
        return built


def _values(matrix: Matrix) -> torch.Tensor:
    """Of a matrix of floats."""
    is_scaled = matrix.row_scales is not None or matrix.tensor_scales is not None
    return dequantize(matrix) if is_scaled else matrix.data


def _rows_by_name(stack: str, source: Source) -> dict[str, slice]:
    half = source.shape[1] // 2
    return {
        None: {stack: ALL},
        "split": {"gate_proj": slice(half), "up_proj": slice(half, None)},
        "interleaved": {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)},
    }[source.halves]


def _rows(layer: Layer, rows: slice) -> Source:
    weights, bias = take(layer.weights, rows), None if layer.bias is None else layer.bias[rows]
    part = dataclasses.replace(layer, weights=weights, bias=bias)
    return Source(
        lambda _: contextlib.nullcontext(part), lambda: None, (1, weights.rows, weights.cols)
    )
