"""What each release stored opens whole: every weight exactly, and outputs up to their rounding."""

import json

import pytest
import store
import torch
from headers import RELEASES
from safetensors.torch import load_file

import nibble

FOLDERS = [release / "stored" for release in RELEASES]
CHECKPOINTS = sorted(path for folder in FOLDERS for path in folder.glob("[qs]*-*"))
each_release = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.parent.name)


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parts[-3]}-{path.name}")


def recorded(folder, name):
    return json.loads((folder / "values.json").read_text())[name]


def assert_same_output(got, folder, name):
    """A result's last bits may change, and later roundings to BF16 carry that on."""
    want = load_file(folder / "outputs.safetensors")[name]
    torch.testing.assert_close(got, want, rtol=0, atol=2**-6 * want.abs().max().item(), msg=name)


def assert_same_modules(modules, folder):
    assert store.module_digests(modules) == recorded(folder, "modules")
    for name, module in modules.items():
        assert_same_output(store.output(module), folder, name)


@each(CHECKPOINTS)
def test_the_reader_gives_every_layer(path):
    want = recorded(path.parent, path.name)["layers"]
    assert len(want) >= 9
    assert store.layer_digests(path).items() >= want.items()


@each([path for path in CHECKPOINTS if path.is_dir()])
def test_from_pretrained_gives_the_same_model(path):
    model = nibble.from_pretrained(path)
    assert store.module_digests(model) == recorded(path.parent, path.name)["modules"]
    assert_same_output(store.logits(model), path.parent, path.name)


@each_release
def test_pickled_modules(folder):
    assert_same_modules(torch.load(folder / "modules.pt", weights_only=False), folder)


@each_release
def test_a_state_dict(folder):
    modules = store.modules(seed=2)
    assert not store.module_digests(modules).items() & recorded(folder, "modules").items()
    modules.load_state_dict(torch.load(folder / "state_dict.pt"))
    assert_same_modules(modules, folder)
