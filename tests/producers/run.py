"""Has the real quantisers write small checkpoints, and compares Nibble with their own weights.

    python tests/producers/run.py [--check-only] [TOOL ...]

Each tool is installed in build/producers/TOOL/env, over this environment's PyTorch. If all of a
tool's schemes pass, its fixtures and its rows in docs/producers.md are written anew.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import safetensors.torch
import torch

import nibble

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "python/cli"))
from producer_exports import FIXTURES, PAGE, check, current_page  # noqa: E402
from program import BUILD  # noqa: E402

# The requirement, and the schemes that Nibble should refuse.
TOOLS = {
    "llmcompressor": ("llmcompressor==0.15.0", {"W6A16", "MXFP6A16", "SpinQuant R4", "QuIP"}),
    "modelopt": ("nvidia-modelopt[hf]==0.49.0", {"INT8 SmoothQuant", "INT4 AWQ"}),
    "gptqmodel": ("gptqmodel==7.6.0", set()),
    "autoawq": ("autoawq==0.2.9", {"GEMV"}),
    "autoround": ("auto-round==0.16.1", set()),
    "quark": ("amd-quark==0.13", {"uint4_wo_128", "mxfp6_e3m2"}),
}
KEPT_LAYER, KEPT_ROWS = "model.layers.0.self_attn.k_proj", 8


def install(requirement, environment):
    """A path file puts this environment's packages behind the tool's own."""
    python, stamp = environment / "bin/python", environment / "installed"
    if stamp.exists() and stamp.read_text() == requirement:
        return python
    subprocess.run(
        [sys.executable, "-m", "venv", "--clear", "--without-pip", environment], check=True
    )
    packages = next(environment.glob("lib/*/site-packages"))
    (packages / "shared.pth").write_text(sysconfig.get_path("purelib"))
    pins = requirement, f"torch=={torch.__version__.partition('+')[0]}"
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *pins], check=True)
    stamp.write_text(requirement)
    return python


def produce(tool, folder):
    python, log = install(TOOLS[tool][0], folder / "env"), folder / "log.txt"
    shutil.rmtree(folder / "out", ignore_errors=True)
    (folder / "out").mkdir()
    settings = os.environ | {"HF_HUB_OFFLINE": "1", "TORCHDYNAMO_DISABLE": "1"}
    words = python, HERE / f"tools/by_{tool}.py", folder / "out"
    with log.open("w") as file:
        done = subprocess.run(words, cwd=folder, env=settings, stdout=file, stderr=file)
    if done.returncode:
        sys.exit(f"{tool} failed; see {log}")


def check_whole_model(export, is_refused):
    try:
        logits = nibble.from_pretrained(export)(torch.arange(8)[None]).logits
    except nibble.Error:
        assert is_refused
    else:
        assert not is_refused and logits.isfinite().all()


def fixture_files(export):
    settings = json.loads((export / "config.json").read_text())["quantization_config"]
    settings.get("meta", {}).pop("offload_to_disk_path", None)
    yield f"{export.name}/config.json", json.dumps({"quantization_config": settings})
    for path in export.glob("*quant*_config.json"):
        yield f"{export.name}/{path.name}", path.read_text()
    tensors = safetensors.torch.load_file(export / "model.safetensors")
    kept = {name: tensor for name, tensor in tensors.items() if name.startswith(KEPT_LAYER)}
    yield f"{export.name}/model.safetensors", safetensors.torch.save(kept)
    if (path := export.parent / f"{export.name}.safetensors").exists():
        rows = safetensors.torch.load_file(path)[KEPT_LAYER][:KEPT_ROWS]
        yield path.name, safetensors.torch.save({KEPT_LAYER: rows})


def check_tool(tool, out):
    requirement, refused = TOOLS[tool]
    title = requirement.replace("[hf]", "").replace("==", " ")
    exports, rows = sorted(path for path in out.iterdir() if path.is_dir()), []
    for export in exports:
        if export.name in refused:
            (out / f"{export.name}.safetensors").unlink(missing_ok=True)
        try:
            result = check(export)
            check_whole_model(export, export.name in refused)
            rows.append(f"| {title} | {export.name} | {result} |\n")
        except (AssertionError, nibble.Error) as failure:
            result = f"FAILED: {failure!r}"
        print(f"{tool}, {export.name}: {result}", flush=True)
    if len(rows) < len(exports):
        return False
    with zipfile.ZipFile(FIXTURES / f"{tool}.zip", "w") as archive:
        archive.comment = "".join(rows).encode()
        for export in exports:
            for name, content in fixture_files(export):  # undated, so that a rerun changes nothing
                archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 9)
    PAGE.write_text(current_page())
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", nargs="*", metavar="TOOL", help=", ".join(TOOLS))
    parser.add_argument("--check-only", action="store_true", help="reuse the last exports")
    arguments, passed = parser.parse_args(), []
    for tool in arguments.tools or TOOLS:
        if tool not in TOOLS:
            parser.error(f"there is no tool {tool}")
        if not arguments.check_only:
            produce(tool, BUILD / "producers" / tool)
        passed.append(check_tool(tool, BUILD / "producers" / tool / "out"))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
