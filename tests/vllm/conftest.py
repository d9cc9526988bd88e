"""Makes the checkout look installed to vLLM, with the entry point that pyproject.toml gives it."""

import importlib.metadata
import os
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from engines import ON_GPU

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
VERSION = importlib.metadata.version("vllm")


def write_entry_points(folder):
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    groups["vllm.platform_plugins"] = {"torch": "engines:choose_platform"}
    info = folder / "nibble_checkout-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: nibble-checkout\nVersion: 0\n")
    lines = (
        f"[{group}]\n{name} = {value}\n"
        for group in groups
        for name, value in groups[group].items()
    )
    (info / "entry_points.txt").write_text("".join(lines))


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    write_entry_points(folder)
    sys.path.append(str(folder))
    os.environ |= {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "VLLM_CACHE_ROOT": str(ROOT / "build/vllm/cache" / VERSION),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }
    if not ON_GPU:
        os.environ |= {"OMP_NUM_THREADS": "1", "TORCH_COMPILE_DISABLE": "1"}
        if VERSION != "0.26.0":  # later runners have Triton kernels
            os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("no GPU")
