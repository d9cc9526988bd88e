"""Model folders as people have them."""

import json
import shutil

import pytest
import torch
from tiny import llama, logits_of
from writers import WRITERS

import nibble
from layers import assert_same_bits

SHARD = "model-00002-of-00003.safetensors"


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    torch.manual_seed(0)
    tiny = llama(WRITERS["gptq"], num_hidden_layers=1)
    folder = tiny.save(tmp_path_factory.mktemp("clean"), shards=3)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [3, 5]}, indent=2))
    return folder, logits_of(nibble.from_pretrained(folder))


@pytest.fixture
def folder(clean, tmp_path):
    return shutil.copytree(clean[0], tmp_path / "Mes modèles (2)")


def assert_like_clean(clean, path):
    model = nibble.from_pretrained(path)
    assert_same_bits(logits_of(model), clean[1])
    assert model.generation_config.eos_token_id == [3, 5]


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_ways_to_name_a_folder(clean, folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    monkeypatch.chdir(folder)
    for path in (folder, f"{folder}/", f"~/{folder.name}", "."):
        assert_like_clean(clean, path)


def test_a_cache_of_symbolic_links(clean, folder, tmp_path):
    snapshot = tmp_path / "snapshots" / "0123abc"
    snapshot.mkdir(parents=True)
    for number, file in enumerate(list(folder.iterdir())):
        blob = file.rename(folder / f"{number:040x}")
        (snapshot / file.name).symlink_to(f"../../{folder.name}/{blob.name}")
    assert_like_clean(clean, snapshot)
    (snapshot / SHARD).resolve().unlink()
    with pytest.raises(nibble.Error, match=SHARD):
        nibble.from_pretrained(snapshot)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_configs_saved_on_windows(clean, folder, encoding):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert_like_clean(clean, folder)


def test_other_files_are_passed_over(clean, folder):
    for name in (f"._{SHARD}", ".DS_Store", "consolidated.safetensors", "pytorch_model.bin"):
        (folder / name).write_bytes(b"\0\5\26\7")
    assert_like_clean(clean, folder)


def test_a_missing_shard_is_named(folder):
    (folder / SHARD).unlink()
    with pytest.raises(nibble.Error, match=SHARD):
        nibble.from_pretrained(folder)
    (folder / "model.safetensors.index.json").unlink()
    with pytest.raises(nibble.Error, match=SHARD):
        nibble.from_pretrained(folder)


def test_a_config_of_another_model_is_named(folder):
    for message, change in {
        r"gate_proj has shape \(256, 128\), but the config needs \(512": {"intermediate_size": 512},
        r"has no model.layers.1.": {"intermediate_size": 256, "num_hidden_layers": 2},
        "config.json: .*'SILU'": {"hidden_act": "SILU"},
        "config.json: .*vocab_size": {"vocab_size": "96"},
        "no model_type 'lama'": {"model_type": "lama"},
    }.items():
        edit_config(folder, **change)
        with pytest.raises(nibble.Error, match=message):
            nibble.from_pretrained(folder)
    (folder / "config.json").unlink()
    with pytest.raises(nibble.Error, match="has no config.json"):
        nibble.from_pretrained(folder)


def test_loading_shows_progress(folder, capsys):
    nibble.from_pretrained(folder)
    assert "Loading weights: 100%" in capsys.readouterr().err


def test_what_nibble_does_not_understand_is_refused(folder):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    for cause, change in {
        "rotation": {"rotation": "hadamard"},
        "hqq": {"quant_method": "hqq"},
    }.items():
        edit_config(folder, quantization_config=settings | change)
        with pytest.raises(nibble.Error, match=cause):
            nibble.from_pretrained(folder)
