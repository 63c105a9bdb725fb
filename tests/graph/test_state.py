import pytest
import torch

import engine
from engine.backend.coreml.pte_files import read_pte
from engine.backend.coreml.specs import compute_units_of
from engine.driver.pipeline.lowering import configure_lowering
from engine.numerics.tolerance import Tolerance
from tests.models import export, lower, values


def cache_write(s, where, new):
    s.cache[:, where] = new
    return s.cache.sum(1)


def cache(positions, **options):
    return lower(
        export(cache_write, torch.tensor(positions), values(2, len(positions), 4), cache=torch.zeros(2, 8, 4)),
        **options,
    )


@pytest.mark.parametrize("position", [3, -1])
def test_a_single_entry_update_is_core_ml_state(position):
    lowered = cache([position], rules=None)
    assert (lowered.plan.target, lowered.on_cpu, lowered.plan.state[0].placement) == ("iOS18", [], "coreml")
    assert "coreml_update_state" in lowered.mil_ops()


def test_a_buffer_used_on_both_sides_stays_in_the_program_and_its_users_are_listed():
    (state,) = cache([0, 1, 2]).plan.to_dict()["state"]
    assert state["placement"] == "cpu"
    assert {(use["op"], use["placement"]) for use in state["uses"]} == {
        ("aten.index_put.default", "cpu"),
        ("aten.sum.dim_IntList", "coreml"),
    }


def test_fix_makes_a_prefill_one_delegate_with_state():
    lowered = cache([0, 1, 2], fix=True)
    assert (lowered.on_cpu, lowered.plan.state[0].placement) == ([], "coreml")


def test_state_that_only_cpu_ops_read_stays_on_the_cpu():
    def body(s, x):
        seen = torch.asinh(s.level)
        s.level.copy_(x * 2)
        return seen

    lowered = lower(export(body, values(4), level=torch.zeros(4)))
    assert lowered.plan.state[0].placement == "cpu" and "read_state" not in lowered.mil_ops()


def test_a_reader_moves_to_its_writers_partition():
    def body(s, x):
        early = s.total * 2
        s.total.add_(torch.asinh(x.cos()))
        return early + x

    lowered = lower(export(body, values(4), total=torch.zeros(4)))
    assert (len(lowered.plan.partitions), lowered.plan.state[0].partition) == (2, 1)


def test_a_float16_model_has_state():
    program = export(cache_write, torch.tensor([3]), values(2, 1, 4).half(), cache=torch.zeros(2, 8, 4).half())
    lowered = lower(program, trial=False)
    assert (lowered.on_cpu, lowered.plan.state[0].placement) == ([], "coreml")


def test_state_can_be_declined():
    assert "read_state" not in cache([3], take_over_mutable_buffer=False).mil_ops()


@pytest.mark.parametrize("options", [{}, {"take_over_mutable_buffer": False}])
def test_a_buffer_that_does_not_start_at_zero_stays_in_the_program_with_its_value(options):
    def body(s, x):
        return s.total.add_(x) * s.peak.copy_(s.peak.maximum(x)) + s.count.add_(x)

    starts = {"total": torch.full((32,), 5.0), "peak": torch.full((32,), -torch.inf), "count": torch.zeros(32)}
    lowered = lower(export(body, values(32), **starts), **options)
    assert lowered.findings("warn") == []
    assert [state.name for state in lowered.plan.state if state.placement == "coreml"] == ["count"] * (not options)
    assert engine.verify(lowered.program, lowered=lowered.edge.to_executorch()).passed


def with_buffers(count, dynamic=None, width=32):
    def body(s, x):
        total = x.sum(0)
        for n in range(count):
            total = getattr(s, f"memory{n}").mul_(0.5).add_(total).tanh()
        return total

    buffers = {f"memory{n}": torch.zeros(width) for n in range(count)}
    return export(body, values(4, width), dynamic=dynamic, **buffers)


def placements(lowered):
    return [state.placement for state in lowered.plan.state]


@pytest.mark.slow
def test_more_than_two_buffers_stay_in_the_program_where_the_neural_engine_is_allowed():
    lowered = lower(with_buffers(3, width=32768))
    assert (placements(lowered), len(lowered.plan.partitions), lowered.on_cpu) == (["cpu"] * 3, 1, [])
    assert "its delegate would have 3 states" in str(lowered.plan)
    assert "coreml_update_state" not in lowered.mil_ops()
    assert placements(lower(with_buffers(2, width=32768), right=False)) == ["coreml"] * 2


def test_a_small_delegate_keeps_more_than_two_buffers_and_loses_the_neural_engine():
    lowering = configure_lowering({"forward": with_buffers(3)}, "ios18")
    (delegate,) = read_pte(lowering.pte.buffer).coreml_delegates("forward")
    assert compute_units_of(delegate.compile_specs) == "cpu_and_gpu"
    assert [state.placement for state in lowering.plans[0].state] == ["coreml"] * 3
    assert lowering.verify(Tolerance("fp16")).passed


@pytest.mark.slow
def test_state_with_a_range_of_sizes_loses_the_neural_engine_in_its_own_method_only():
    ranged = with_buffers(3, dynamic=({0: torch.export.Dim("rows", min=2, max=9)},))
    other = export(lambda s, x: s.total.add_(x).cos(), values(32), total=torch.zeros(32))
    lowering = configure_lowering({"forward": ranged, "other": other}, "ios18")
    file = read_pte(lowering.pte.buffer)
    units = [compute_units_of(file.coreml_delegates(name)[0].compile_specs) for name in ("forward", "other")]
    assert units == ["cpu_and_gpu", "all"]
    assert {state.placement for plan in lowering.plans for state in plan.state} == {"coreml"}
    assert lowering.verify(Tolerance("fp16")).passed
