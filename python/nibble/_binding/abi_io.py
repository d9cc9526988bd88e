"""nibble_io.h in ctypes."""

import ctypes
from ctypes import POINTER, c_char_p, c_float, c_size_t
from ctypes import c_int32 as i32
from ctypes import c_int64 as i64
from ctypes import c_void_p as pointer

from . import abi
from .library import load

MAX_RANK = 8
STORE_EXACT = 0
STORE_COMPRESSED_TENSORS = 1


class Tensor(abi.Descriptor):
    _fields_ = [
        *abi.fields(c_char_p, "name file dtype"),
        *abi.fields(i32, "format rank"),
        ("shape", i64 * MAX_RANK),
        ("data", pointer),
        ("bytes", c_size_t),
        ("layer", c_char_p),
        ("is_calibration", ctypes.c_bool),
    ]


class LayerInfo(abi.Descriptor):
    _fields_ = [
        *abi.fields(c_char_p, "name convention unsupported"),
        ("encoding", abi.Encoding),
        ("experts", i32),
        *abi.fields(i64, "n k bytes"),
        ("has_bias", ctypes.c_bool),
        ("halves", i32),
        ("acts", abi.Encoding),
        ("padding", ctypes.c_uint32),
    ]


class ExpertsInfo(abi.Descriptor):
    _fields_ = abi.fields(i64, "gate_up down router")


class Layer(abi.Descriptor):
    _fields_ = [
        ("weights", POINTER(abi.Matrix)),
        ("bias", pointer),
        ("bias_type", i32),
        ("input_scale", c_float),
        ("input_format", i32),
    ]


class StoredLayer(abi.Descriptor):
    _fields_ = [("name", c_char_p), ("encoding", abi.Encoding), ("input_format", i32)]


lib = load("libnibble_io.so")
abi.declare(lib.nib_model_open, c_char_p, POINTER(pointer))
abi.declare(lib.nib_model_close, pointer, result=None)
abi.declare(lib.nib_model_config, pointer, result=c_char_p)
abi.declare(lib.nib_model_file, pointer, i64, result=c_char_p)
abi.declare(lib.nib_tensor_count, pointer, result=i64)
abi.declare(lib.nib_tensor_get, pointer, i64, POINTER(Tensor))
abi.declare(lib.nib_tensor_find, pointer, c_char_p, POINTER(i64))
abi.declare(lib.nib_tensor_evict, pointer, i64)
abi.declare(lib.nib_layer_count, pointer, result=i64)
abi.declare(lib.nib_layer_get, pointer, i64, POINTER(LayerInfo))
abi.declare(lib.nib_layer_find, pointer, c_char_p, POINTER(i64))
abi.declare(lib.nib_experts_find, pointer, c_char_p, POINTER(ExpertsInfo))
abi.declare(lib.nib_layer_load, pointer, i64, i32, POINTER(POINTER(Layer)))
abi.declare(lib.nib_layer_free, POINTER(Layer), result=None)
abi.declare(
    lib.nib_model_create, c_char_p, POINTER(Tensor), i64, POINTER(abi.Encoding), POINTER(pointer)
)
abi.declare(lib.nib_model_create_like, pointer, POINTER(Tensor), i64, POINTER(pointer))
abi.declare(lib.nib_matrix_store, POINTER(abi.Matrix), i32, POINTER(pointer))
abi.declare(
    lib.nib_config_store, POINTER(StoredLayer), i64, i32, c_char_p, c_size_t, POINTER(c_size_t)
)
abi.declare(lib.nib_recipe_quantizes, c_char_p, result=ctypes.c_bool)
abi.declare(lib.nib_recipe_fused, c_char_p, result=c_char_p)
abi.declare(lib.nib_recipe_tensor_scale, c_float, result=c_float)
abi.declare(lib.nib_recipe_group, POINTER(i64), i64, result=i32)
