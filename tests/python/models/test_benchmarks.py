"""The decoding and overhead benchmarks, at tiny sizes."""

import json
from unittest import mock

import pytest
import torch
import transformers

import decode
import overhead


def test_decoding_gives_the_tokens_of_generate(device):
    model = decode.build("tiny", "bf16", device, 2)
    with torch.no_grad():
        decoder = decode.Decoder(model, 2, 10)
        tokens = decoder.run(decoder.step, 10)
    prompt = tokens[:, :1].to(device)
    assert torch.equal(model.generate(prompt, max_new_tokens=10).cpu(), tokens)


@pytest.mark.full
def test_every_variant_is_timed(device, capsys):
    decode.main(["--size", "tiny", "--device", device, "--tokens", "6"])
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [row["tokens_per_second"] > 0 for row in rows] == [True] * len(decode.VARIANTS)


def test_the_full_size_is_gpt_oss_20bs():
    with torch.device("meta"):
        model = transformers.GptOssForCausalLM(transformers.GptOssConfig(**decode.SIZES["20b"]))
    assert round(model.num_parameters() / 1e9, 2) == 20.91


def test_every_call_is_measured(device):
    assert overhead.measure(device, rounds=1).keys() == overhead.cases(device).keys()


def test_a_call_over_its_budget_fails_the_benchmark():
    added = {"Op": overhead.BUDGET_US, "Norm": overhead.BUDGET_US + 0.1}
    with mock.patch("overhead.measure", return_value=added), pytest.raises(SystemExit) as failure:
        overhead.main(["--device", "cuda"])
    assert failure.value.code == "over the budget of 15 microseconds: Norm"


def test_a_repeated_call_skips_the_checks(device):
    """What keeps the budget, on a host of any speed."""
    for name, call in overhead.cases(device).items():
        call()
        with mock.patch("nibble._binding.addresses._require_like") as check:
            call()
        assert not check.called, name
