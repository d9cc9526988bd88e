"""nibble bench on a whole mixture-of-experts layer."""

import pytest
from program import refused, run_json


@pytest.mark.parametrize(
    ("weights", "acts"), [("mxfp4", "bf16"), ("nvfp4", "nvfp4"), ("q4_0", "q8_1")]
)
def test_it_times_a_layer(device, weights, acts):
    hidden, width = (1024, 736) if device == "cuda" else (128, 96)
    shape = ["--experts", 8, "--top-k", 3, "-n", width, "-k", hidden, "-m", "1,5"]
    words = ["--weights", weights, "--acts", acts, "--device", device]
    rows = run_json("bench", *shape, *words)["rows"]
    assert [(row["m"], row["n"], row["k"]) for row in rows] == [(m, width, hidden) for m in (1, 5)]
    for row in rows:
        assert (row["layer"], row["acts"]) == ("top-3 of 8 experts", acts)
        assert row["roofline_us"] > 0
        assert row["us"] > (row["roofline_us"] if device == "cuda" else 0)  # caches beat memory
        flops = 2 * 3 * width * hidden * 3 * row["m"]
        assert row["tflops"] == pytest.approx(1e-6 * flops / row["us"], rel=1e-4)


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        ("--top-k 2", 2, "give --experts"),
        ("--experts 4 --top-k 5", 2, "from 1 to 4"),
        ("--experts 4 model", 2, "does not go with a MODEL"),
        ("--experts 2000", 1, "experts is 2000"),
        ("--experts 64 --top-k 33 -n 32 -k 32", 1, "top_k is 33"),
        ("--experts 4 -n 720", 1, "multiple of 32"),
    ],
)
def test_refusals(words, status, cause):
    refused("bench", "--device", "cpu", *words.split(), status=status, saying=[cause])
