"""Integers beyond 32 bits. Each model is lowered on small ids, and judged on ordinary ones."""

import pytest
import torch
from executorch.runtime import Runtime
from torch.export import Dim

from engine import interpret, to_executorch
from tests.models import Model, export, lower

SMALL, ORDINARY = torch.tensor([1, 2, 3, 4]), torch.tensor([30000, 50000, 49999, 150000])
TABLE = torch.nn.Embedding(1000, 4).requires_grad_(False)
ALL_OUTSIDE = "rules: [{id: outside, summary: this machine has no Core ML, ops: ['*'], verdict: cpu}]"


def rolling(ids):
    state = torch.zeros_like(ids[0])
    for token in ids:
        state = (state * 131 + token) % 1000000007
    return state


HASHES = {
    "product": lambda ids: ids * 100003 % 1000,
    "returned": lambda ids: ids * 100003,
    "in two steps": lambda ids: (ids * 300 + 7) * 300 // 11,
    "bigram": lambda ids: (ids[:-1] * 50257 + ids[1:]) % 4096,
    "square": lambda ids: ids.square() % 97 + ids**2 % 89 + ids * ids % 83,
    "stored factors": lambda ids: (ids * torch.tensor([1, 31, 961, 29791])).sum() % 1009,
    "shift and xor": lambda ids: ((ids << 16) ^ ids) >> 5 & 1023,
    "alpha": lambda ids: torch.add(ids, ids, alpha=100003).fmod(1000),
    "prod": lambda ids: ids[:3].prod() % 1000,
    "matmul": lambda ids: ids[None] @ torch.tensor([[9001], [9002], [9003], [9004]]),
    "long sum": lambda ids: ids.repeat(10000).sum(),
    "from int32": lambda ids: ids.int().long() * 100003 % 1000,
    "through floats": lambda ids: (ids.float() * 65536).long() % 1000,
    "from floats": lambda ids: (ids.float() / 2).floor().long() * 100003 % 1000,
    "compared": lambda ids: (ids * 100003 > 2**30) & (ids < 2**32),
    "picked": lambda ids: torch.where(ids > 2, ids * 100003, 0).sort()[0].flip(0) % 1000,
    "sorted": lambda ids: (ids // 20000 * 2**32).argsort(stable=True, descending=True),
    "rolling": rolling,
    "negative": lambda ids: (7 - ids) * 100003 % 1000,
    "beyond a double": lambda ids: (ids * 1099511627791).fmod(1000) + ids**4 % 1000,
    "running product": lambda ids: ids[:3].cumprod(0) % 1000,
    "accumulated": lambda ids: ids[:1].index_put((ids * 0,), ids * 8000, accumulate=True),
    "padded": lambda ids: torch.nn.functional.pad(ids, (1, 0), value=2**33) % 1000,
    "in a branch": lambda ids: torch.cond(ids[0] > 0, lambda i: i * 100003, torch.neg, (ids,)) % 1000,
}
ORDINARY_ARITHMETIC = {
    "positions from a mask": lambda ids, mask: (mask.cumsum(0) * mask - 1) * 1000,
    "masked ids": lambda ids, mask: ids * mask + (1 - mask) * -1000000000,
    "flat index": lambda ids, mask: torch.arange(500000.0).index_select(0, ids * 100000 + mask),
    "pairs of positions": lambda ids, mask: mask * torch.arange(4) * torch.arange(4)[:, None] * 100003,
    "after a remainder": lambda ids, mask: ids % 1000 * 100003,
    "after a clamp": lambda ids, mask: ids.clamp(0, 1000) * 100003,
    "after an argmax": lambda ids, mask: ids.argmax(0) * 100003,
    "codes from digits": lambda ids, mask: (mask * torch.tensor([1, 256, 256, 16]).cumprod(0)).sum(),
    "sentinel": lambda ids, mask: ids.masked_fill(mask == 0, -(2**31)).amax(),
    "int32": lambda ids, mask: ids.int() * 100003,
}


def run(lowered, *inputs):
    return interpret(to_executorch(lowered.edge).buffer)("forward", *inputs)


@pytest.mark.slow
def test_hashes_of_ordinary_ids_are_exact():
    lowered = lower(export(lambda s, ids: [each(ids) for each in HASHES.values()], SMALL), right=False, trial=False)
    results = dict(zip(HASHES, run(lowered, ORDINARY), strict=True))
    assert [name for name, each in HASHES.items() if not torch.equal(results[name], each(ORDINARY))] == []


def test_the_portable_kernels_give_those_results_too(rule_file):
    """The interpreter runs the ops outside Core ML in torch, so only ExecuTorch's own runtime shows their faults."""
    names = "negative", "beyond a double", "shift and xor", "running product", "sorted"
    hashes = [HASHES[name] for name in names]
    program = export(lambda s, ids: [each(ids) for each in hashes], SMALL)
    lowered = lower(program, ["ios18", rule_file(ALL_OUTSIDE)], right=False, trial=False)
    loaded = Runtime.get().load_program(to_executorch(lowered.edge).buffer)
    results = loaded.load_method("forward").execute([ORDINARY])
    assert [each.tolist() for each in results] == [each(ORDINARY).tolist() for each in hashes]


@pytest.mark.slow
def test_a_negative_remainder_is_right_wherever_it_runs_outside(rule_file):
    def body(s, ids, divisors):
        in_branch = torch.cond(ids.sum() < 0, lambda x: x % 7 + (x * 3).int() % -5, lambda x: x + 1, (ids,))
        return in_branch, ids % 7, ids.int() % 2147483647, ids % divisors, ids.short() % -3

    given = torch.tensor([-9, 4, -7, -1]), torch.tensor([4, -3, 7, -5])
    lowered = lower(export(body, *given), ["ios18", rule_file(ALL_OUTSIDE)], right=False)
    loaded = Runtime.get().load_program(to_executorch(lowered.edge).buffer)
    results = loaded.load_method("forward").execute(given)
    assert [each.tolist() for each in results] == [each.tolist() for each in body(None, *given)]
    assert not lowered.plan.notes


def test_ordinary_arithmetic_stays_in_core_ml():
    def body(s, ids, mask):
        return [each(ids, mask) for each in ORDINARY_ARITHMETIC.values()]

    assert lower(export(body, SMALL, torch.tensor([1, 1, 1, 0])), right=False).on_cpu == []


@pytest.mark.parametrize("example", [torch.zeros(4).long(), torch.ones(4).long()])
def test_the_lookup_after_a_hash_is_in_core_ml(example):
    model = Model(lambda s, ids: s.table(ids * 100003 % 1000), table=TABLE)
    program = torch.export.export(model, (example,), dynamic_shapes=(({0: Dim("n", max=16)},),))
    lowered = lower(program, precision="fp32", right=False)
    assert lowered.on_cpu == ["mul", "remainder"] and len(lowered.plan.partitions) == 1
    assert torch.equal(run(lowered, ORDINARY)[0], model(ORDINARY))


def test_a_division_by_a_number_lowers_on_both_sides():
    lowered = lower(export(lambda s, ids: (ids // 2, ids * 100003 // 2), SMALL))
    assert lowered.on_cpu == ["mul", "div"]


def test_ids_are_bounded_by_their_table():
    assert lower(export(lambda s, ids: (s.table(ids), ids * 100003 % 7), SMALL, table=TABLE)).on_cpu == []


def test_a_sample_raises_the_bound_of_its_input():
    times = 1700000000000 + SMALL * 5000
    lowered = lower(export(lambda s, t: ((t - t[0]) // 1000).clamp(0, 99) * 2, SMALL), samples=[(times,)])
    assert run(lowered, times)[0].tolist() == [0, 10, 20, 30]
    assert "mul" not in lowered.on_cpu


def test_a_buffer_is_followed_from_call_to_call():
    def body(s, token):
        return s.state.copy_((s.state * 131 + token) % 1000000007) + 0

    eager = Model(body, state=torch.zeros(4).long())
    loaded = interpret(to_executorch(lower(export(body, SMALL, state=torch.zeros(4).long())).edge).buffer)
    assert all(torch.equal(loaded("forward", ORDINARY)[0], eager(ORDINARY)) for _ in range(5))


def test_a_counter_stays_in_core_ml():
    assert lower(export(lambda s, n: s.count.add_(n) * 64, SMALL, count=torch.zeros(4).long())).on_cpu == []
