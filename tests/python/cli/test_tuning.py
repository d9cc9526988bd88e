"""Plans that are recorded for a machine."""

import dataclasses

import pytest
from program import refused, run_json

import nibble
from layers import Backend

N, K = 200, 736


@pytest.fixture
def records(tmp_path, monkeypatch):
    monkeypatch.setenv("NIBBLE_CACHE_DIR", str(tmp_path / "new cache"))
    return tmp_path / "new cache" / "tuned-plans.txt"


@pytest.mark.gpu
def test_prepare_takes_the_last_plan_recorded(records):
    on = Backend("cuda")
    matrix, x = on.sample.weights("mxfp4", N, K), on.sample.matrix("bf16", 20, K)
    problem = nibble.Problem(on.target, "mxfp4", "bf16", N, K)
    plans = nibble.plans(problem, 20)
    for plan in (plans[-1], plans[len(plans) // 2]):
        nibble.record_plan(problem, 20, plan)
    layer = on.layer(matrix, "bf16", 24)
    layer.check(x)
    assert (layer.plan.constraints, layer.plan.tuned) == (plan.constraints, True)
    assert not layer.op.plan(1).tuned
    assert not on.layer(matrix, "bf16", 24, batch_invariant=True).op.plan(20).tuned
    assert on.layer(matrix, "bf16", 24, kernel="general").op.plan(20).kernel == "general"

    # As an editor on Windows might leave it, and then cut short.
    first, second = records.read_bytes().splitlines()
    records.write_bytes(b"\xef\xbb\xbf" + second + b"\r\nnotes\r\n" + first[:-2])
    assert on.layer(matrix, "bf16", 24).op.plan(20).constraints == plan.constraints

    with pytest.raises(nibble.Error, match="not one that nib_plan_list gives"):
        nibble.record_plan(problem, 20, dataclasses.replace(plan, block_m=7))
    records.unlink()
    records.mkdir()
    assert not on.layer(matrix, "bf16", 24).op.plan(20).tuned
    with pytest.raises(nibble.Error, match="cannot write tuned-plans.txt.*Is a directory"):
        nibble.record_plan(problem, 20, plan)


@pytest.mark.gpu
@pytest.mark.parametrize(("layer", "lines"), [([], 1), (["--experts", 8], 2)], ids=["dense", "moe"])
def test_bench_tunes(records, layer, lines):
    words = ["bench", "-m", 12, "-n", 2048, "-k", 2048, *layer]
    assert [row["tuned"] for row in run_json(*words, "--tune")["rows"]] == [True]
    assert len(records.read_text().splitlines()) == lines
    assert [row["tuned"] for row in run_json(*words)["rows"]] == [True]


def test_refusals(records):
    refused("bench", "--tune", "--device", "cpu", saying=["needs a GPU"])
    refused("bench", "--tune", "--stages", 3, status=2, saying=["--stages", "--tune"])
    problem = nibble.Problem("cpu", "mxfp4", "bf16", N, K)
    with pytest.raises(nibble.Error, match="only one plan"):
        nibble.record_plan(problem, 1, nibble.plan(problem, 1))
    assert not records.exists()
