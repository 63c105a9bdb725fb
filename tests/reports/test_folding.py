"""What a plan's text folds into one line, and what it never does."""

import json

import pytest

from engine.graph.planning.plan_text import compare_targets, describe_plan
from engine.graph.planning.records import FLOAT16_ERROR, FLOAT16_RANGE, PASS_CRASH, TRIAL, Finding
from engine.reports.explanation.summary import describe_nodes
from engine.reports.saved_plan import MethodAnswers, read_saved_plan
from tests.cli.support import ROOT, run


@pytest.fixture
def plan():
    plan = read_saved_plan(ROOT / "tests/released/316a3a8/plan.json").plans[0]
    for node in plan.nodes:
        node.findings += [Finding("everywhere", None, "repair", "as usual")] * (node.placement == "coreml")
    return plan


def test_routine_repairs_take_one_line_unless_asked_for(plan, tmp_path):
    for text in (str(plan), describe_plan(plan, brief=True)):
        (line,) = (line for line in text.splitlines() if "repair" in line)
        assert line.strip() == "routine repairs of 10 ops: everywhere, gelu-tanh"
        assert "index-put-beside-slice" in text and "8-bit-input" in text
    whole = plan.describe(unfolded=True)
    assert "as usual" in whole and "routine" not in whole and all(node.name in whole for node in plan.nodes)
    (tmp_path / "plan.json").write_text(json.dumps(plan.to_dict()))
    assert [run("check", tmp_path / "plan.json", *flag).stdout for flag in ([], ["--all"])] == [
        f"{plan}\n",
        f"{whole}\n",
    ]
    assert compare_targets({"a": plan}).splitlines()[-1].split() == ["routine", "repairs", "10", "ops"]


@pytest.mark.parametrize(
    "finding",
    [
        Finding(FLOAT16_RANGE, None, "repair", "see this", draft={"scale": 0.5}),
        Finding(FLOAT16_ERROR, None, "float32", "see this"),
        Finding("my-scale", None, "repair", "see this", for_float16="rescaled"),
        Finding(PASS_CRASH, None, "repair", "see this"),
        Finding(TRIAL, None, "decompose", "see this"),
        Finding("everywhere", None, "warn", "see this"),
        Finding("slow", None, "not_ane", "see this"),
    ],
    ids=lambda finding: finding.rule,
)
def test_what_needs_attention_never_folds(plan, finding):
    plan.nodes[-1].findings.append(finding)
    assert "see this" in str(plan) and "see this" in describe_plan(plan, brief=True)


def test_each_scale_gives_its_own_peak_and_lists_every_op(plan):
    small, *followers, peak = (node for node in plan.nodes if node.placement == "coreml")
    for node in followers:
        node.findings.append(Finding(FLOAT16_RANGE, None, "repair", "it follows", cause=peak.name))
    for node, reason in (small, "it is a little large"), (peak, "it peaks"):
        node.findings.append(Finding(FLOAT16_RANGE, None, "repair", reason, draft={"scale": 0.5}))
    (block,) = (block for block in str(plan).split("\n\n") if FLOAT16_RANGE in block)
    head, reason, place, *listed, other_reason, other_place = block.splitlines()
    assert (head, reason, place.split()[0]) == (f"repair: {FLOAT16_RANGE}, 10 ops", "  it peaks", peak.name)
    assert (other_reason, other_place.split()[0]) == ("  it is a little large", small.name)
    assert {node.name for node in followers} <= set(" ".join(listed).replace(",", "").split())
    first, second = (line for line in describe_plan(plan, brief=True).splitlines() if FLOAT16_RANGE in line)
    assert "9 ops  it peaks (" in first and "1 conv2d" in first and second.endswith("1 op   it is a little large")


def explained(plan):
    return describe_nodes(MethodAnswers(plan, {}, None).explain(plan.nodes))


def test_explain_counts_further_repairs_and_describes_every_warning(plan):
    inside = [node for node in plan.nodes if node.placement == "coreml"]
    for number, node in enumerate(inside):
        node.findings = [Finding(f"rule-{number}", None, "warn" if number < 4 else "repair", f"reason {number}")]
    text = explained(plan)
    assert [number for number in range(len(inside)) if f"reason {number}" in text] == [0, 1, 2, 3]
    assert "6 more nodes in Core ML with a repair: rule-4 (1), rule-5 (1)," in text and "rule-9 (1)\n  --all" in text


def test_explain_describes_once_the_nodes_that_differ_only_in_their_scale(plan):
    plan.nodes = [node for node in plan.nodes if node.placement == "coreml"]
    for number, node in enumerate(plan.nodes):
        node.findings = [Finding("ane-sums", None, "repair", f"scaled by {2**number}", scale=2**number)]
    text = explained(plan)
    assert text.count("scaled by") == 1 and "hold for 9 more nodes, not all with this scale: " in text
