"""Blackwell's kernels, on Blackwell or over the model on an H100. See `make test-model`.

The other test files run them too, as the `tcgen05` and `scaled` back ends.
"""

import os
import re
import subprocess

import pytest
import torch
from program import ROOT, command

import nibble
from layers import MODELLED, Backend, with_pairs, with_tiled_scales
from moe_layers import Moe
from nibble.testing import reference
from nibble.testing.experts import Experts

pytestmark = [pytest.mark.gpu, pytest.mark.native]

KERNELS = {"sm100": "tcgen05", "sm120": "scaled"}
BLOCK_SCALED = [
    *((weights, acts) for weights in ("int2", "int3") for acts in ("mxfp4", "nvfp4")),
    ("mxfp4", "mxfp4"),
    ("nvfp4", "nvfp4"),
    ("mxfp4", "mxfp8"),
    ("mxfp8", "mxfp8"),
]


@pytest.fixture(params=KERNELS.values())
def native(request):
    return Backend(request.param)


@with_pairs(*BLOCK_SCALED)
def test_rings_go_round(native, weights, acts):
    """Each block has several tiles, and each tile more stages than the ring."""
    m, n, k = 150, 300, 1184
    layer = native.layer(native.sample.weights(weights, n, k), acts, m, block_m=64, stages=2)
    x = native.sample.matrix(acts, m, k)
    layer.check(x, bias=native.sample.normal(n))
    layer.check(with_tiled_scales(x, extra_columns=4), out_padding=1)


@with_pairs(*BLOCK_SCALED)
def test_the_native_packing_serves_the_other_kernels(native, weights, acts):
    matrix, x = native.sample.weights(weights, 200, 736), native.sample.matrix(acts, 30, 736)
    for kernel in ("portable", "general", *["stream"] * (native.kernel == "tcgen05")):
        layer = Backend(kernel).layer(matrix, acts, 30)
        layer.check(x)
    assert torch.equal(reference.decode(layer.op.weights.unpack()), reference.decode(matrix))


@pytest.mark.parametrize("weights", ["bf16", "f16"])
def test_routed_nvfp4_activations_with_swizzled_scales(weights):
    on = Backend("tcgen05")
    experts = [on.sample.weights(weights, 256, 128) for _ in range(4)]
    routing, x_rows = on.routing("indexed", 4, 256)
    x = with_tiled_scales(on.sample.matrix("nvfp4", x_rows, 128))
    on.layer(experts, "nvfp4", 256, layout="indexed").check(x, routing=routing)


@with_pairs(("nvfp4", "nvfp4"), ("mxfp4", "mxfp4"))
def test_a_whole_layer(native, weights, acts):
    moe = Moe(native, Experts.sample(native.sample, weights, 6, 192, 96), acts, 3, 40)
    moe.check(native.sample.floats(40, 192, torch.bfloat16), logits=native.sample.normal(40, 6))


# ---- Kernels with a line changed ----

SOURCES = {
    "sm100": ["sm100/main_loop.cuh", "sm100/output.cuh", "tma/ring_loads.cuh"],
    "sm120": ["mma/pipeline.cuh", "sm120/scaled_tile.cuh"],
}
TILES = {
    "sm100": ["--block-n", 128, "--block-k", 128, "--stages", 3],
    # K ends in the first stage.
    "sm120": ["--block-n", 32, "--block-k", 256, "--stages", 2, "--split-k", 1],
}
GUARD = re.compile(
    r"\s+(barrier_wait|wait_for_\w+|fence_\w+|commit_\w+|sync_threads|__syncthreads|"
    r"publish_barriers|copy_scales?\w*|write_weight_scales|load_token_scales|"
    r"allocate_no_more|free_columns)\b"
)


def lines_of(source):
    return list(enumerate((ROOT / "kernels" / source).read_text().splitlines(), 1))


def removals():
    """Each wait, fence and scale copy, made dead. The statement may go on to the next line."""
    for target, sources in SOURCES.items():
        for source in sources:
            for number, line in lines_of(source):
                if match := GUARD.match(line):
                    edit = f"{source}:{number}:if (false) {line}"
                    yield pytest.param(target, edit, id=f"{target}-{match[1]}-{number}")


def selftest(target, edit):
    """In a process of its own, since the model's objections end the CUDA context."""
    if target != MODELLED:
        pytest.skip(f"needs the model of {target}")
    pair = ["--weights", "mxfp4", "--acts", "mxfp4", "--kernel", KERNELS[target]]
    words = command("selftest", *pair, *TILES[target], "--block-m", 32)
    environment = os.environ | {"NIBBLE_MODEL_EDIT": edit}
    return subprocess.run(words, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("target", KERNELS)
def test_the_unchanged_kernel_passes(target):
    done = selftest(target, "")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("target", "edit"), list(removals()))
def test_no_wait_fence_or_scale_copy_can_go(target, edit):
    done = selftest(target, edit)
    assert done.returncode == 1
    assert re.search(
        "The model objects|wrong results|is off by|ILLEGAL_ADDRESS", done.stdout + done.stderr
    ), done.stderr


@pytest.mark.parametrize("target", KERNELS)
def test_a_broken_kernel_gives_way_to_the_portable_one(target, monkeypatch):
    if target != MODELLED:
        pytest.skip(f"needs the model of {target}")
    on, m = Backend("cuda"), 2048
    matrix, x = on.sample.weights("mxfp4", 300, 256), on.sample.matrix("mxfp4", 70, 256)
    options = {"block_m": 64, "block_n": 128}
    sound = on.layer(matrix, "mxfp4", m, **options)
    sound.check(x)
    assert (sound.plan.kernel, sound.plan.fell_back) == (KERNELS[target], False)

    source, right, wrong = (
        "common/decode_scaled.cuh",
        "0x7531 : 0x6420) - 0x7F",
        "0x6420 : 0x7531) - 0x7F",
    )
    [(number, line)] = [(number, line) for number, line in lines_of(source) if right in line]
    monkeypatch.setenv("NIBBLE_MODEL_EDIT", f"{source}:{number}:{line.replace(right, wrong)}")
    broken = on.layer(matrix, "mxfp4", m, **options)
    broken.check(x)
    assert (broken.plan.kernel, broken.plan.fell_back) == ("portable", True)
    with pytest.raises(nibble.Error, match="wrong results on this GPU"):
        on.layer(matrix, "mxfp4", m, kernel=KERNELS[target], **options)
