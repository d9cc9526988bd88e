"""What reaches the terminal, and what a failed command leaves."""

import json
import os
import signal
import subprocess
import time

import pytest
import torch
from program import command, inspect, refused, run, run_json, snapshot, sparse_model
from writers import LAYER, plain, save_model

HOSTILE = "a\x1b[2J\n\r\x7f\x9b\u202e é 量"


def test_text_from_a_file_stays_text(tmp_path):
    tensors = plain(8, 32).named(HOSTILE) | plain(8, 40).named(f"{HOSTILE}.odd"[::-1])
    model = save_model(tmp_path / "model", tensors)
    x = save_model(tmp_path / "x", {"x": torch.ones(1, 32).bfloat16()}) / "model.safetensors"
    output = "--output", tmp_path / "y.safetensors"
    for words, status, lines in [
        (("inspect", model), 0, 6),
        (("quantize", model, tmp_path / "out", "--format", "mxfp4"), 0, 2),
        (("matmul", model, "--layer", HOSTILE, "--input", x, *output, "--device", "cpu"), 0, 1),
        (("bench", model, "--layer", HOSTILE, "-m", 1, "--device", "cpu"), 0, 3),
        (("dequantize", model, "--layer", "absent", *output), 1, 1),
    ]:
        done = subprocess.run(command(*words), capture_output=True)
        said = (done.stdout + done.stderr).decode()
        assert (done.returncode, said.count("\n")) == (status, lines), said
        assert said.replace("\n", "").isprintable() and "\\x1b" in said and "量" in said
    assert run("inspect", model, "--json").stdout.isascii() and HOSTILE in inspect(model)


@pytest.mark.parametrize("cut", range(3))
def test_json_lists_every_layer_whatever_the_reason_quotes(tmp_path, cut):
    folder = tmp_path / os.fsdecode(b"latin-1 \xe9")
    folder.mkdir()
    tensors = {f"{name}.weight": torch.ones(1, 32, dtype=torch.uint8) for name in "ab"}
    (save_model(tmp_path, tensors) / "model.safetensors").rename(folder / "model.safetensors")
    assert all("missing" in layer["unsupported"] for layer in inspect(folder).values())
    settings = {"quantization_config": {"quant_method": "x" * cut + "量" * 40}}
    (folder / "config.json").write_text(json.dumps(settings))
    reasons = [layer["unsupported"] for layer in run_json("inspect", folder)["layers"]]
    assert len(reasons) == 2 and '量"' in reasons[0]


def test_a_glob_that_matches_nothing_is_reported(tmp_path):
    tensors = {f"l.{name}.weight": torch.ones(4, 32) for name in ("q_proj", "up_proj", "o_proj")}
    words = "quantize", save_model(tmp_path / "in", tensors), tmp_path / "out", "--format", "fp8"
    done = run(*words, "--ignore", "*q_proj, *up_proj,o_proj,")
    assert "1 of 3 layers" in done.stdout
    assert done.stderr.count("\n") == 1 and '"o_proj", which matches no layer' in done.stderr


@pytest.mark.parametrize("broken", ["full", "pipe"])
def test_a_result_that_cannot_be_printed_changes_no_file(tmp_path, broken):
    source, old = plain(8, 32).save(tmp_path / "in"), tmp_path / "old.safetensors"
    x = save_model(tmp_path / "x", {"x": torch.ones(1, 32).bfloat16()}) / "model.safetensors"
    old.write_text("precious")
    before, (reader, pipe) = snapshot(tmp_path), os.pipe()
    os.close(reader)
    with open("/dev/full", "w") as full, open(pipe, "w") as closed:
        for words in [
            ("quantize", source, old, "--format", "fp8"),
            ("quantize", source, tmp_path / "new", "--format", "fp8"),
            ("matmul", source, "--layer", LAYER, "--input", x, "--output", old, "--device", "cpu"),
        ]:
            stdout = full if broken == "full" else closed
            done = subprocess.run(command(*words), stdout=stdout, stderr=subprocess.PIPE)
            assert done.returncode == 1 and b"standard output" in done.stderr
            assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGQUIT", "SIGKILL"])
def test_an_interrupted_command_never_blocks_a_retry(tmp_path, name):
    number, out = getattr(signal, name), tmp_path / "out"
    large, small = sparse_model(tmp_path / "large.safetensors", 65536, 32768), tmp_path / "small"
    retry = "quantize", plain(8, 32).save(small), out, "--format", "fp8"
    out.mkdir()

    def restore_signals():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGQUIT, signal.SIG_DFL)

    words = command("quantize", large, out, "--format", "mxfp4")
    with subprocess.Popen(words, cwd=small, preexec_fn=restore_signals) as child:
        while child.poll() is None and not list(out.glob("*/output")):
            time.sleep(0.005)
        refused(*retry, saying=["not empty"])  # while the first is still at work
        child.send_signal(number)
    assert child.returncode == -number
    assert len(os.listdir(out)) == (name == "SIGKILL")
    run(*retry)
    assert sorted(os.listdir(out)) == ["config.json", "model.safetensors"]


def test_output_that_could_not_be_read_back_is_refused(tmp_path):
    source = save_model(tmp_path / "in", plain(8, 32).named("a" * 1017))
    refused("quantize", source, tmp_path / "out", "--format", "nvfp4", saying=["limit of 1024"])
    assert os.listdir(tmp_path) == ["in"]


@pytest.mark.full
def test_two_hundred_thousand_experts(tmp_path):
    names = [
        f"model.layers.{i // 3072}.mlp.experts.{i // 3 % 1024}.w{i % 3 + 1}" for i in range(199680)
    ]
    entries = {
        f"{'language_model.' * 3}{name}.weight": {
            "dtype": "BF16",
            "shape": [1, 16],
            "data_offsets": [32 * i, 32 * i + 32],
        }
        for i, name in enumerate(names)
    }
    header, source, out = (
        json.dumps(entries).encode(),
        tmp_path / "in.safetensors",
        tmp_path / "out",
    )
    source.write_bytes(len(header).to_bytes(8, "little") + header + b"\x80\x3f" * 16 * len(names))
    subprocess.run(command("quantize", source, out, "--format", "nvfp4"), check=True)
    assert (out / "model.safetensors.index.json").stat().st_size > 64 << 20
    for shard in out.glob("*.safetensors"):  # the safetensors package's own limit
        with shard.open("rb") as file:
            assert int.from_bytes(file.read(8), "little") <= 100_000_000
    assert "100.0%" in run("inspect", out).stdout.splitlines()[-1]


@pytest.mark.full
def test_files_join_a_folder_all_together_or_not_at_all(tmp_path):
    shape = "--weights", "mxfp4", "--acts", "mxfp8", "-m", 1, "-n", 64, "-k", 64
    words = "compile", "--arch", "sm80", *shape, "--kernel", "general", "--output", tmp_path
    if "nvrtc" not in run_json("info")["cuda"]:
        pytest.skip("no NVRTC")
    run(*words)
    first, *_, last = sorted(tmp_path.iterdir())
    first.write_text("precious")
    last.unlink()
    last.mkdir()
    before = snapshot(tmp_path)
    assert "Is a directory" in run(*words, status=1).stderr
    assert snapshot(tmp_path) == before
