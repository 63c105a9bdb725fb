import pytest
import torch
from executorch.exir import to_edge_transform_and_lower

from engine import RulesPartitioner
from engine.backend.coreml.packages import coreml_delegates, read_file
from engine.backend.executorch.settings import Settings
from engine.reports.neural_engine.op_support import judge_lowered, judge_saved
from examples import decoder, gather_packages
from tests.models import export, lower, values


def eligibility(lowered):
    return judge_lowered(list(coreml_delegates(lowered.edge.exported_program())), lowered.plan, Settings("ios18"))


def gather(index, **options):
    return lower(export(lambda s, x: x[:, s.index], values(2, 700), index=index), **options)


@pytest.mark.slow
@pytest.mark.parametrize("index", [torch.arange(10) ** 2, torch.arange(576).flip(0), -torch.arange(12).view(3, 4)])
def test_the_fixed_gather_stores_every_index_inline(index):
    (plain,), (fixed,) = gather(index).saved(), gather(index, fix=True).saved()
    stored = [
        [op.indices.name in s.weight_file for op in s.function.operations if op.op_type == "gather"]
        for s in (plain, fixed)
    ]
    assert stored == [[True], [False] * -(-index.numel() // 9)]


def test_a_run_becomes_a_slice_and_an_overlong_index_is_left():
    assert "gather" not in gather(torch.arange(3, 650), fix=True).mil_ops()
    (finding,) = gather(torch.arange(577).flip(0), fix=True).findings("not_ane")
    assert "too long" in finding.reason


def test_ops_are_traced_to_their_nodes_and_edge_casts_are_listed_separately():
    result = eligibility(lower(export(lambda s, x: x.relu().cumsum(1).sigmoid().cos(), values(1, 8))))
    found = [(op.node, op.status) for op in result.ops]
    statuses = ["eligible", "not eligible", "eligible", "no evidence"]
    assert found == list(
        zip([f"aten_{op}_default" for op in ("relu", "cumsum", "sigmoid", "cos")], statuses, strict=True)
    )
    assert (result.summary()["hand_overs"], result.summary()["edge_casts"]) == (2, 1)


def test_the_gather_packages_show_the_boundary(tmp_path, capsys):
    gather_packages.write_variants(tmp_path, quantized=False)
    assert "gather-10.mlpackage: 10 in the weight file" in capsys.readouterr().out
    flagged = [
        path.stem
        for path in sorted(tmp_path.iterdir())
        if any(
            f.rule == "gather-long-index"
            for op in judge_saved(read_file(path), Settings(None)).ops
            for f in op.findings
        )
    ]
    assert (len(list(tmp_path.iterdir())), flagged) == (4, ["gather-10"])


@pytest.mark.slow
def test_prefill_and_decode_share_weights_in_one_pte(tmp_path):
    def write(name, programs):
        partitioner = RulesPartitioner("ios18", fix=True)
        lowered = to_edge_transform_and_lower(programs, partitioner=[partitioner]).to_executorch()
        (tmp_path / name).write_bytes(lowered.buffer)
        if len(partitioner.plans) > 1:  # The file has no debug handles, yet each op is traced to its node.
            ops = partitioner.neural_engine(lowered).prediction.ops
            assert all("attention" in op.node for op in ops if op.op in ("matmul", "softmax"))
            assert [op.node[:11] for op in ops if op.op == "linear"] == ["aten_linear"] * 10
        return partitioner.plans, (tmp_path / name).stat().st_size

    programs = {"prefill": decoder.export(8, layers=1, width=256), "decode": decoder.export(1, layers=1, width=256)}
    (plans, both), (_, one) = write("both.pte", programs), write("one.pte", programs["decode"])
    assert [(len(plan.partitions), {state.placement for state in plan.state}) for plan in plans] == [(1, {"cpu"})] * 2
    assert both < 1.2 * one
    result = judge_saved(read_file(tmp_path / "both.pte"), Settings(None))
    assert sorted(delegate.method for delegate in result.delegates) == ["decode", "prefill"]
