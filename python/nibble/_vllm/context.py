"""What all of a model's layers share while it loads, and the choices of format that follow."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.model_loader.weight_utils import download_weights_from_hf

from .._binding import recipe
from .._binding.checkpoint import LayerInfo, Model
from .._binding.encoding import Encoding
from .._binding.library import Error, Status
from .._binding.planning import Options, Problem, plan
from .._binding.tensors import FLOAT_TYPES, float_format, resolve, target_of
from .catalog import Catalog, is_plain
from .readers import Readers
from .report import Report
from .settings import Settings

_LOAD_FORMATS = "auto", "hf", "safetensors"
_MANY_ROWS = 4096


def refusal(what: str) -> Error:
    return Error(f"--quantization nibble does not support {what}", Status.UNSUPPORTED)


class Context:
    def __init__(self, engine: Any, model: str, mappers: Sequence[Any]) -> None:
        self.engine = engine
        self.settings = settings = Settings.of(engine.additional_config)
        _check_engine(engine)
        self.catalog = Catalog(Model(_folder_of(engine, model)), mappers)
        self.report, self.readers = Report(), Readers()
        self.device = resolve(torch.get_default_device())
        self.target = target_of(self.device)
        self.dtype = engine.model_config.dtype
        self.own_type = Encoding(float_format("dtype", self.dtype))
        self.options = Options(
            out_type=self.own_type.format,
            batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
            range=settings.range,
            exact=settings.exact,
            pdl=settings.pdl,
            no_native=settings.no_native,
            cpu_threads=torch.get_num_threads() if self.target == "cpu" else 0,
        )
        self.is_building = True
        self._wanted = self._wanted_encoding()
        self._check_options()

    def _quantises(self, layer: LayerInfo) -> bool:
        is_chosen = recipe.quantizes(layer.name) and not self.settings.ignores(layer.name)
        return is_plain(layer) and is_chosen

    def _wanted_encoding(self) -> Encoding | None:
        name = self.settings.weights
        if name in ("int2", "int3", "int4"):
            widths = [layer.k for layer in self.catalog.layers if self._quantises(layer)]
            return Encoding(name, recipe.integer_group(widths), 1, self.own_type.format)
        return Encoding.of(name) if name else None

    def _check_options(self) -> None:
        """An option that does nothing is a mistake."""
        layers, path, acts = self.catalog.layers, self.catalog.model.path, self.settings.acts
        if self._wanted and not any(map(self._quantises, layers)):
            raise Error(f"weights is {self.settings.weights}, but {path} has no layer to quantise")
        stored = [layer.encoding for layer in layers if not is_plain(layer)]
        formats = sorted({encoding.format for encoding in [*stored, self._wanted] if encoding})
        if acts and not stored and not self._wanted:
            raise Error(f"acts is given, but {path} is not quantised; give weights too")
        for name in acts.keys() - formats if isinstance(acts, dict) else ():
            raise Error(f"acts names {name}, but the weights are {', '.join(formats)}")

    def encoding_for(self, layers: Sequence[LayerInfo], widths: Sequence[int]) -> Encoding | str:
        """What 16-bit layers with these values of K become, or why they stay with vLLM."""
        if not layers:
            return "the checkpoint has no layer of that name"
        if any(self.settings.ignores(layer.name) for layer in layers):
            return "the option ignore names them"
        if any(k % 8 for k in widths):
            return "their inputs are not a multiple of 16 bytes wide"
        if self._wanted and all(map(self._quantises, layers)):
            try:
                for k in widths:
                    self._wanted.bytes(1, k)
            except Error:
                return f"their inputs are not a whole number of {self._wanted} blocks"
            return self._wanted
        if self.settings.all_layers:
            return self.own_type
        return "heads and routers keep 16 bits" if self._wanted else "they are not quantised"

    def acts_for(
        self, weights: Encoding, stated: Encoding | None, n: int, k: int
    ) -> tuple[Encoding, str]:
        """Also a remark for the log, if that is not what the checkpoint has `stated`."""
        if weights.format in FLOAT_TYPES:
            return self.own_type, ""
        if chosen := self.settings.acts_for(weights):
            return chosen, ""
        if not stated:
            return self.own_type, ""
        if reason := _obstacle(Problem(self.target, weights, stated, n, k)):
            return self.own_type, f" (the checkpoint's activations are {stated}, but {reason})"
        return stated, ""

    def finish(self) -> None:
        """Each layer calls it after loading. The first call finds the whole model built."""
        if self.is_building:
            self.is_building = False
            self.catalog.check_all_found()
            self.report.write()


@functools.cache
def _obstacle(problem: Problem) -> str | None:
    """Where a GPU would widen them again, quantising activations only loses time and accuracy."""
    try:
        route = plan(problem, _MANY_ROWS).route
    except Error as error:
        return str(error)
    is_widened = problem.target != "cpu" and route in FLOAT_TYPES
    return f"{problem.target} would multiply them as {route}" if is_widened else None


def _check_engine(engine: Any) -> None:
    if (load_format := engine.load_config.load_format) not in _LOAD_FORMATS:
        raise refusal(f"--load-format {load_format}; it takes {', '.join(_LOAD_FORMATS)}")
    offload = engine.offload_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        raise refusal("--cpu-offload-gb or --offload-group-size, which move packed weights")
    if engine.parallel_config.enable_eplb:
        raise refusal("--enable-eplb, which moves packed experts")


def _folder_of(engine: Any, model: str) -> str:
    """vLLM's loader then finds the same files in its cache."""
    if os.path.isdir(model):
        return model
    draft = engine.speculative_config and engine.speculative_config.draft_model_config
    config = draft if draft and model != engine.model_config.model else engine.model_config
    load = engine.load_config
    for pattern in ("*.json", "*.safetensors"):
        folder: str = download_weights_from_hf(
            model,
            load.download_dir,
            [pattern],
            config.revision,
            ignore_patterns=load.ignore_patterns,
        )
    return folder
