"""Compiles kernels with no GPU, and reads their machine code."""

import importlib.metadata
import re
import subprocess

import pytest

import nibble


def require_compiler():
    try:
        nibble.compiler_version()
    except nibble.Error as error:
        pytest.skip(str(error))


def instructions(cubin):
    """Opcodes and their operands. The disassembler comes with Triton, which PyTorch installs."""
    files = importlib.metadata.files("triton")
    program = next(file for file in files if file.name == "nvdisasm").locate()
    listing = subprocess.run([program, "-c", cubin], check=True, capture_output=True, text=True)
    return re.findall(r"/\*[0-9a-f]+\*/\s+(?:\{\s+)?(?:@\S+ )?([A-Z][\w.]*)(.*)", listing.stdout)


def opcodes(cubin):
    """Such as "HMMA.16816.F32"."""
    return {opcode for opcode, _ in instructions(cubin)}
