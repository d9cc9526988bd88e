"""The scalar codecs against ml_dtypes."""

import ctypes

import ml_dtypes
import numpy as np
import pytest

from nibble._binding.library import load

TYPES = {
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e8m0": ml_dtypes.float8_e8m0fnu,
    "bf16": ml_dtypes.bfloat16,
    "f16": np.float16,
}
SATURATING = ["e2m1", "e4m3", "e5m2"]
EVERY_BF16 = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)

# NumPy warns when it converts a signalling NaN, or overflows.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def call(function, array, result_type, *extra):
    result = np.empty(array.size, result_type)
    pointers = (ctypes.c_void_p(each.ctypes.data) for each in (array, result))
    getattr(load("libcodec_arrays.so"), function)(*pointers, array.size, *extra)
    return result


def code_type(name):
    return np.dtype(f"u{np.dtype(TYPES[name]).itemsize}")


def every_code(name):
    return np.arange(1 << ml_dtypes.finfo(TYPES[name]).bits, dtype=np.uint32)


def values_of(name, codes):
    return codes.astype(code_type(name)).view(TYPES[name]).astype(np.float32)


def around_every_tie(name):
    values = values_of(name, every_code(name))
    values = np.unique(values[np.isfinite(values)]).astype(np.float64)
    past_largest = 2 * values[-1] - values[-2]
    values = np.concatenate([[-past_largest], values, [past_largest]])
    ties = ((values[:-1] + values[1:]) / 2).astype(np.float32)
    return np.concatenate([np.nextafter(ties, -np.inf), ties, np.nextafter(ties, np.inf)])


@pytest.mark.parametrize("name", TYPES)
def test_every_code_decodes(name):
    codes = every_code(name)
    got, expected = call(f"decode_{name}", codes, np.float32), values_of(name, codes)
    np.testing.assert_array_equal(np.isnan(got), np.isnan(expected))
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(got[numbers].view(np.uint32), expected[numbers].view(np.uint32))


@pytest.mark.parametrize("name", [*SATURATING, "bf16", "f16"])
def test_rounding_of_every_bf16_and_around_every_tie(name):
    values = np.concatenate([EVERY_BF16[~np.isnan(EVERY_BF16)], around_every_tie(name)])
    limit = float(ml_dtypes.finfo(TYPES[name]).max) if name in SATURATING else np.inf
    expected = np.clip(values, -limit, limit).astype(TYPES[name]).view(code_type(name))
    np.testing.assert_array_equal(call(f"encode_{name}", values, np.uint32), expected)


@pytest.mark.parametrize("name", [*SATURATING, "bf16", "f16"])
def test_nan_stays_nan_where_the_type_has_one(name):
    least_payload = np.array([0x7F800001, 0xFF800001], np.uint32).view(np.float32)
    nans = np.concatenate([EVERY_BF16[np.isnan(EVERY_BF16)], least_payload])
    got = values_of(name, call(f"encode_{name}", nans, np.uint32))
    np.testing.assert_array_equal(got, 6 if name == "e2m1" else np.nan)


@pytest.mark.parametrize("limit", [6, 448])
@pytest.mark.parametrize("rule", ["ceil", "floor", "nearest"])
def test_mx_scale_rules(rule, limit):
    edges = np.array([1.5, 1.75, 2**0.5, 2], np.float32)
    near_edges = [np.nextafter(edges, 0), edges, np.nextafter(edges, 4)]
    amax = np.concatenate([EVERY_BF16[: 1 << 15], *near_edges])
    exact, top = amax.astype(np.float64), np.floor(np.log2(limit))
    exponent = {
        "ceil": np.ceil(np.log2(exact / limit)),
        "floor": np.floor(np.log2(exact)) - top,
        "nearest": np.rint(np.log2(exact)) - top,
    }
    expected = np.where(np.isfinite(amax), np.clip(exponent[rule] + 127, 0, 254), 255)
    got = call("encode_e8m0", amax, np.uint32, limit, list(exponent).index(rule))
    np.testing.assert_array_equal(got, expected)
