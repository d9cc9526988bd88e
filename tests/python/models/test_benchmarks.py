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


def test_every_variant_is_timed(device, capsys):
    decode.main(["--size", "tiny", "--device", device, "--tokens", "6"])
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [row["tokens_per_second"] > 0 for row in rows] == [True] * len(decode.VARIANTS)


def test_the_full_size_is_gpt_oss_20bs():
    with torch.device("meta"):
        model = transformers.GptOssForCausalLM(transformers.GptOssConfig(**decode.SIZES["20b"]))
    assert round(model.num_parameters() / 1e9, 2) == 20.91


@pytest.mark.gpu
def test_an_eager_call_keeps_its_budget(request):
    if hasattr(request.config, "workerinput"):
        pytest.skip("needs an idle machine: run it without -n")
    added = overhead.measure("cuda", rounds=100)
    assert max(added.values()) <= overhead.BUDGET_US, added


def test_a_repeated_call_skips_the_checks(device):
    """What keeps the budget, on a host of any speed."""
    for name, call in overhead.cases(device).items():
        call()
        with mock.patch("nibble._binding.addresses._require_like") as check:
            call()
        assert not check.called, name
