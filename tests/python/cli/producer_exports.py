"""Exports of the real quantisers: how they are checked, kept and tabulated.

tests/producers/run.py makes them. It keeps one layer of each in fixtures/TOOL.zip, as
SCHEME/config.json and SCHEME/model.safetensors, with the tool's own values of its first rows in
SCHEME.safetensors, unless Nibble should refuse the export.
"""

import re
import zipfile

import torch
from program import ROOT
from safetensors.torch import load_file

import nibble
from nibble.checkpoint import Model

FIXTURES = ROOT / "tests/producers/fixtures"
PAGE = ROOT / "docs/producers.md"


def check(export):
    """The encodings that Nibble reads, or its reason for refusing, whichever it should give."""
    __tracebackhide__ = True
    expected = export.parent / f"{export.name}.safetensors"
    with Model(export) as model:
        layers = [info for info in model.layers if info.name.endswith("_proj")]
        if not expected.exists():
            assert all(info.unsupported for info in layers)
            reason = model.info("model.layers.0.self_attn.k_proj").unsupported
            return "Refused: " + reason.replace("model.layers.0.self_attn.k_proj.", "")
        weights = load_file(expected)
        assert weights.keys() == {info.name for info in layers}
        for name, want in weights.items():
            assert want.count_nonzero() > want.numel() / 8
            # The tools round a scale, and then the product, to 16 bits.
            got = nibble.dequantize(model.load(name).weights)[: len(want)]
            torch.testing.assert_close(got, want.float(), rtol=2**-7, atol=2**-24, msg=name.__add__)
    return ", ".join(sorted({f"`{info.encoding}`" for info in layers}))


def schemes():
    for path in sorted(FIXTURES.glob("*.zip")):
        with zipfile.ZipFile(path) as archive:
            folders = [name.partition("/")[0] for name in archive.namelist() if "/" in name]
        yield from ((path.stem, scheme) for scheme in dict.fromkeys(folders))


def extract(tool, scheme, folder):
    with zipfile.ZipFile(FIXTURES / f"{tool}.zip") as archive:
        own = (f"{scheme}/", f"{scheme}.safetensors")
        archive.extractall(folder, [name for name in archive.namelist() if name.startswith(own)])
    return folder / scheme


def current_page():
    """An archive's comment is its tool's rows."""
    rows = "| Producer | Scheme | Read as |\n|---|---|---|\n"
    for path in sorted(FIXTURES.glob("*.zip")):
        with zipfile.ZipFile(path) as archive:
            rows += archive.comment.decode()
    return re.sub(r"\| Producer \|.*\n(\|.*\n)*", lambda _: rows, PAGE.read_text())
