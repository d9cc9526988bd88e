"""Legal plans fit their target, and give right answers when asked for by constraints."""

import collections
import itertools

import pytest

import nibble
from layers import LAYOUTS, Backend, assert_same_bits, gpu_kernels, with_pairs
from nibble.testing.samples import PAIRS

# Bytes of shared memory that one block may have, from NVIDIA's table of compute capabilities.
SHARED_MEMORY = {
    "sm60": 48 * 1024,
    "sm61": 48 * 1024,
    "sm70": 96 * 1024,
    "sm75": 64 * 1024,
    "sm80": 163 * 1024,
    "sm86": 99 * 1024,
    "sm87": 163 * 1024,
    "sm89": 99 * 1024,
    "sm90": 227 * 1024,
    "sm100": 227 * 1024,
    "sm103": 227 * 1024,
    "sm110": 227 * 1024,
    "sm120": 99 * 1024,
    "sm121": 99 * 1024,
}
LARGEST_GGUF_PAIRS = [("q8_0", "q8_1"), ("q6_k", "f16"), ("q5_k", "q8_1")]
SHARDS = 8


@pytest.mark.parametrize("target", SHARED_MEMORY)
def test_every_plan_can_launch(target):
    per_multiprocessor = {"sm60": 64 * 1024, "sm61": 96 * 1024}.get(
        target, SHARED_MEMORY[target] + 1024
    )
    for (weights, acts), layout in itertools.product(PAIRS + LARGEST_GGUF_PAIRS, LAYOUTS):
        assert nibble.supports(target, weights, acts, layout)
        problem = nibble.Problem(target, weights, acts, 2880, 4096, 1 if layout == "dense" else 8)
        for m in (1, 40, 8192):
            plans = nibble.plans(problem, m, layout=layout)
            assert plans[0] == nibble.plan(problem, m, layout=layout)
            for plan in plans:
                context = f"{weights}.{acts} {layout} m={m}: {plan!r}"
                assert plan.smem_bytes <= SHARED_MEMORY[target], context
                assert plan.smem_bytes * plan.ctas_per_sm <= per_multiprocessor, context
                assert plan.tmem_columns * plan.ctas_per_sm <= 512, context
                assert 0 < plan.threads <= 1024 and plan.ctas_per_sm > 0, context


@with_pairs(("mxfp4", "bf16"), ("mxfp4", "mxfp8"))
def test_constraints_are_kept(weights, acts):
    problem = nibble.Problem("sm90", weights, acts, 4096, 4096)
    for m in (1, 512):
        for plan in nibble.plans(problem, m):
            assert nibble.plan(problem, m, **plan.constraints).constraints == plan.constraints
    with pytest.raises(nibble.Error, match="block_m"):
        nibble.plan(problem, 512, block_m=7)


@pytest.mark.parametrize("m", [1, 8, 16, 32])
@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (5760, 2880), (2880, 2880), (2048, 8192)])
def test_a_dependent_launch_cannot_crowd_few_blocks_together(m, n, k):
    """They would go in pairs to the first multiprocessors to fall free, and leave the rest idle."""
    plan = nibble.plan(nibble.Problem("sm90", "mxfp4", "bf16", n, k), m, pdl=True)
    blocks = -(-m // plan.block_m) * -(-n // plan.block_n) * plan.split_k
    assert plan.ctas_per_sm == 1 or blocks > 132, plan


@pytest.mark.parametrize("target", ["sm61", "sm75", "sm80", "sm89"])
def test_pdl_changes_no_plan_where_there_is_no_dependent_launch(target):
    problem = nibble.Problem(target, "mxfp4", "bf16", 2880, 2880)
    for m in (1, 16, 512):
        assert nibble.plans(problem, m, pdl=True) == nibble.plans(problem, m)


def traits(plan):
    """Each constraint's value, and each way of dividing the weights among blocks."""
    division = [(name, getattr(plan, name)) for name in ("block_n", "split_k", "cluster_n")]
    return {*plan.constraints.items(), *itertools.combinations(division, 2)}


def covering(plans):
    """Few plans that have every trait between them."""
    offers = {plan: traits(plan) for plan in plans}
    chosen, unmet = [], set().union(*offers.values())
    while unmet:
        chosen.append(max(offers, key=lambda plan: len(offers[plan] & unmet)))
        unmet -= offers[chosen[-1]]
    return chosen


def shard_of(plans, shard):
    """Plans with one tile stay together, as they share a compiled kernel."""
    by_tile = collections.defaultdict(list)
    for plan in plans:
        by_tile[plan.block_m, plan.block_n, plan.block_k].append(plan)
    return [plan for group in list(by_tile.values())[shard::SHARDS] for plan in group]


@gpu_kernels
@pytest.mark.parametrize("shard", range(SHARDS))
@with_pairs(("mxfp4", "bf16"), ("mxfp4", "mxfp8"))
def test_legal_plans(request, backend, weights, acts, shard):
    m, n, k = backend.rows(300, 45), 600, 2880
    plans = backend.plans(nibble.Problem(backend.target, weights, acts, n, k), m)
    if not request.config.getoption("--exhaustive"):
        plans = covering(plans)
    plans = shard_of(plans, shard)
    if not plans:
        pytest.skip("the other shards hold every plan")
    matrix, x = backend.sample.weights(weights, n, k), backend.sample.matrix(acts, m, k)
    failures = []
    for plan in plans:
        layer = backend.layer(matrix, acts, m, **plan.constraints)
        assert layer.op.plan(m).constraints == plan.constraints
        try:
            assert_same_bits(layer.run(x), layer.check(x), f"{plan}, run twice")
        except AssertionError as failure:
            failures.append(str(failure))
            if "CUDA" in failures[-1]:
                break
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)


@with_pairs(("mxfp4", "bf16"), ("nvfp4", "bf16"), ("mxfp4", "mxfp8"))
def test_default_plans(device, weights, acts):
    backend = Backend(device)
    n, k, heights = 4096, 4096, (1, 8, 9, 16, 17, 33, 64, 128, 200, 512, 2048, 4100)
    if device == "cpu":
        n, k, heights = 70, 256, heights[:9]
    layer = backend.layer(backend.sample.weights(weights, n, k), acts, 0)
    for m in heights:
        layer.check(backend.sample.matrix(acts, m, k))
