"""Compiles and runs dot4_forms.cu, which is no part of the library."""

import ctypes
from pathlib import Path

import torch

SOURCE = Path(__file__).with_suffix(".cu")
KERNELS = Path(__file__).resolve().parents[2] / "kernels"
HEADERS = ("sm60/dot4.cuh", "common/base.cuh", "common/types.h")
FORMS = ("abc", "aac", "aba", "abb", "aaa")
THREADS = 256


def strings(texts):
    encoded = [text.encode() for text in texts]
    return (ctypes.c_char_p * len(encoded))(*encoded)


def compile_forms(library, target):
    """A cubin, from the NVRTC of that path or name, which is 12.9 or later."""
    nvrtc = ctypes.CDLL(str(library))
    for builtins in Path(library).parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(builtins)
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    headers = (
        len(HEADERS),
        strings((KERNELS / name).read_text() for name in HEADERS),
        strings(HEADERS),
    )
    source, name = SOURCE.read_bytes(), SOURCE.name.encode()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, name, *headers) == 0
    options = [f"-arch=sm_{target[2:]}", "--no-cache"]
    assert nvrtc.nvrtcCompileProgram(program, len(options), strings(options)) == 0
    assert nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size)) == 0
    cubin = ctypes.create_string_buffer(size.value)
    assert nvrtc.nvrtcGetCUBIN(program, cubin) == 0
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return cubin.raw


def run_form(cubin, form, cases):
    """`cases` are int32 rows of a, b, c and padding on the GPU, a multiple of THREADS of them."""
    driver = ctypes.CDLL("libcuda.so.1")
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    results = torch.zeros(len(cases), dtype=torch.int32, device=cases.device)
    torch.cuda.synchronize()
    assert driver.cuModuleLoadData(ctypes.byref(module), cubin) == 0
    assert driver.cuModuleGetFunction(ctypes.byref(function), module, form.encode()) == 0
    pointers = [ctypes.c_void_p(each.data_ptr()) for each in (cases, results)]
    arguments = (ctypes.c_void_p * 2)(*map(ctypes.addressof, pointers))
    shape = len(cases) // THREADS, 1, 1, THREADS, 1, 1
    assert driver.cuLaunchKernel(function, *shape, 0, None, arguments, None) == 0
    torch.cuda.synchronize()
    assert driver.cuModuleUnload(module) == 0
    return results
