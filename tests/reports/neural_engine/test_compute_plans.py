"""`ane --measured` on what ExecuTorch's compute plan script prints. The devices in these plans are made up."""

import pytest
from executorch.examples.apple.coreml.scripts import coreml_compute_plan

import engine
from tests.cli.support import run, run_json
from tests.runtime import support


@pytest.fixture
def printed(tmp_path, capsys):
    """Writes the file, and the script's own report of the given rows."""
    (tmp_path / "m.pte").write_bytes(support.two_counters())

    def write(label, on_cpu, by_type=True, times=1):
        (delegate,) = (
            each for each in engine.neural_engine(tmp_path / "m.pte").prediction.delegates if each.method == "up"
        )
        ops = [op.op for op in delegate.ops + delegate.edge_casts] * times
        capsys.readouterr()
        rows = [("main", f"ios18.{op}", "CPU" if op in on_cpu else "ANE") for op in ops]
        coreml_compute_plan._print_report(label, rows, by_type)
        (tmp_path / "plan.txt").write_text("a warning of the script's\n" + capsys.readouterr().out)
        return "ane", tmp_path / "m.pte", "--measured", tmp_path / "plan.txt"

    return write


@pytest.mark.parametrize("label", ["up_0.mlpackage", "renamed.mlpackage"])
def test_a_plan_is_compared_by_op_type(printed, label):
    command = printed(label, {"add"})
    (found,) = run_json(*command)["compute_plans"]
    assert (found["method"], found["measured_devices"]) == ("up", {"ane": found["ops"] - 1, "cpu": 1})
    assert {each["op"] for each in found["op_types"] if each["measured_off"]} == {"add"}
    assert "measured (a compute plan) for up, delegate 0" in run(*command).stdout


def test_totals_alone_name_the_scripts_flag(printed):
    assert "--show_non_ane" in run(*printed("up_0.mlpackage", {"add"}, by_type=False)).stdout


def test_a_plan_of_another_model_or_a_cut_one_is_refused(printed):
    assert "not a compute plan of this model" in run(*printed("up_0.mlpackage", {"add"}, times=5), status=2).stderr
    command = printed("up_0.mlpackage", {"add", "mul"})
    command[-1].write_text(command[-1].read_text().rstrip().rpartition("\n")[0])
    assert "cut short" in run(*command, status=2).stderr
