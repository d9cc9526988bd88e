"""ggml's CPU multiplication, from the libraries of an installed llama-cpp-python."""

import ctypes
import functools
import importlib.util
import weakref
from collections.abc import Iterator
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor

from nibble import Matrix

TYPE_IDS = {"f32": 0, "q4_0": 2, "q4_k": 12, "mxfp4": 39}


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class _PoolParams(ctypes.Structure):
    _fields_ = (("opaque", c_int64 * 128),)


# The result, then the arguments.
_SIGNATURES = {
    "init": (c_void_p, _InitParams),
    "free": (None, c_void_p),
    "new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "threadpool_params_init": (None, c_void_p, c_int),
    "threadpool_new": (c_void_p, c_void_p),
    "backend_cpu_init": (c_void_p,),
    "backend_cpu_reg": (c_void_p,),
    "backend_cpu_buffer_type": (c_void_p,),
    "backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "backend_cpu_set_threadpool": (None, c_void_p, c_void_p),
    "backend_get_device": (c_void_p, c_void_p),
    "backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "backend_supports_op": (c_bool, c_void_p, c_void_p),
    "backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "backend_buffer_free": (None, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
    "log_set": (None, c_void_p, c_void_p),
}
_QUIET = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda *_: None)


@functools.cache
def _ggml() -> SimpleNamespace:
    spec = importlib.util.find_spec("llama_cpp")
    if not spec or not spec.origin:
        raise ModuleNotFoundError("llama-cpp-python is not installed; see docs/cpu.md")
    library = ctypes.CDLL(str(Path(spec.origin).parent / "lib" / "libggml-cpu.so"))
    functions = {
        name: ctypes.CFUNCTYPE(*types)((f"ggml_{name}", library))
        for name, types in _SIGNATURES.items()
    }
    functions["log_set"](_QUIET, None)
    return SimpleNamespace(**functions)


@functools.cache
def _backend(threads: int) -> int:
    ggml, params = _ggml(), _PoolParams()
    backend: int = ggml.backend_cpu_init()
    ggml.threadpool_params_init(ctypes.byref(params), threads)
    ggml.backend_cpu_set_n_threads(backend, threads)
    ggml.backend_cpu_set_threadpool(backend, ggml.threadpool_new(ctypes.byref(params)))
    return backend


def _buffer_types(backend: int) -> Iterator[int]:
    """The plain one, and those that repack weights, which llama.cpp prefers."""
    ggml = _ggml()
    yield ggml.backend_cpu_buffer_type()
    address = ggml.backend_reg_get_proc_address(
        ggml.backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts"
    )
    list_extras = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)
    for extra in list_extras(ggml.backend_get_device(backend)):
        if not extra:
            return
        yield extra


def _blocks(matrix: Matrix) -> Tensor:
    """ggml's MXFP4 block is the scale, then elements j and j + 16 in byte j."""
    if matrix.scales is None:
        return matrix.data
    codes = torch.stack([matrix.data & 15, matrix.data >> 4], -1).view(matrix.rows, -1, 2, 16)
    return torch.cat([matrix.scales[..., None], codes[:, :, 0] | codes[:, :, 1] << 4], -1)


class Graph:
    """One graph that multiplies F32 input by every copy of the weights, as a model's would."""

    def __init__(self, matrix: Matrix, x: Tensor, copies: int, backend: int, kind: int) -> None:
        ggml = _ggml()
        self.backend, self.shape = backend, (len(x), matrix.rows)
        contexts = [ggml.init(_InitParams(1 << 20, None, True)) for _ in range(2)]
        type_id = TYPE_IDS[matrix.encoding.format]
        self.weights = [
            ggml.new_tensor_2d(contexts[0], type_id, matrix.cols, matrix.rows)
            for _ in range(copies)
        ]
        self.x = ggml.new_tensor_2d(contexts[1], TYPE_IDS["f32"], matrix.cols, len(x))
        self.graph = ggml.new_graph(contexts[1])
        for weights in self.weights:
            self.y = ggml.mul_mat(contexts[1], weights, self.x)
            ggml.build_forward_expand(self.graph, self.y)
        for context, place in zip(contexts, (kind, ggml.backend_cpu_buffer_type()), strict=True):
            weakref.finalize(self, ggml.free, context)
            buffer = ggml.backend_alloc_ctx_tensors_from_buft(context, place)
            weakref.finalize(self, ggml.backend_buffer_free, buffer)
        self.is_supported = ggml.backend_supports_op(backend, self.y)
        if self.is_supported:
            blocks = _blocks(matrix)
            for tensor, data in ((self.x, x), *((each, blocks) for each in self.weights)):
                ggml.backend_tensor_set(tensor, data.data_ptr(), 0, data.nbytes)

    def compute(self) -> None:
        if status := _ggml().backend_graph_compute(self.backend, self.graph):
            raise RuntimeError(f"ggml's status is {status}")

    def result(self) -> Tensor:
        y = torch.empty(self.shape)
        _ggml().backend_tensor_get(self.y, y.data_ptr(), 0, y.nbytes)
        return y


def graphs(matrix: Matrix, x: Tensor, copies: int, threads: int) -> list[Graph]:
    """One for each way that ggml can hold these weights."""
    backend = _backend(threads)
    every = (Graph(matrix, x, copies, backend, kind) for kind in _buffer_types(backend))
    return [graph for graph in every if graph.is_supported]
