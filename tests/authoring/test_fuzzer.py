"""`engine test` on rules that are right on their own examples."""

import pytest
import yaml

from tests.cli.support import run, run_json


@pytest.fixture
def rule(rule_file):
    def write(call, examples=(), **keys):
        examples = [{"call": call, "x": "f32[3,4]", "y": "f32[3,4]"}, *examples]
        spec = {"id": "mine", "summary": "s", "verdict": "repair", **keys, "examples": examples}
        return rule_file(yaml.safe_dump({"format": 3, "rules": [spec]}))

    return write


def failure(path):
    (failed,) = (result for result in run_json("test", path, status=1) if result["status"] == "failed")
    return failed


def test_a_failure_is_shrunk_to_an_example_that_fails_when_it_is_pasted(rule):
    keys = {"match": "sum(a + b, dims)", "replace": "aten.sum(a, dims) + aten.sum(b, dims)", "when": "is_tensor(b)"}
    call = "aten.sum(aten.add(x, y), [-1])"
    found = failure(rule(call, **keys))
    assert found == failure(rule(call, **keys)) and len(found["example"]) < 250
    results = run_json("test", rule(call, yaml.safe_load(found["example"]), **keys), status=1)
    assert [result["status"] for result in results[:2]] == ["passed", "failed"]


def test_a_rewrite_that_overflows_float16_fails(rule):
    keys = {"match": "x * (y / 512)", "replace": "x * y / 512", "applies": {"precision": "fp16"}}
    assert "in float16" in failure(rule("aten.mul(x, aten.div(y, 512))", **keys))["detail"]


def test_a_rewrite_that_multiplies_a_mask_by_zero_fails(rule):
    keys = {"ops": ["aten.relu"], "when": "self.dtype == 'float32'", "replace": "self * (self > 0)"}
    assert "it gives nan" in failure(rule("aten.relu(x)", **keys))["detail"]


def test_what_no_test_reaches_is_reported(rule):
    keys = {
        "ops": ["aten.cos", "aten.sin"],
        "when": "node.op == 'aten.cos' and self.shape == [3, 4]",
        "replace": "aten.cos(self + 0)",
    }
    assert "no test reached the op aten.sin" in run("test", rule("aten.cos(aten.add(x, y))", **keys)).stdout


@pytest.mark.parametrize(
    ("call", "shape", "problem"),
    [("aten.sin(x)", "f32[2]", "has no op that this case is for"), ("aten.cos(x)", "i32[2]", "2 clauses")],
)
def test_a_near_miss_must_be_near(rule, call, shape, problem):
    cases = {"flat": {"when": "self.rank == 2 and self.dtype == 'float32'"}}
    quiet = {"call": call, "x": shape, "fires": False, "near": "flat"}
    path = rule("aten.cos(aten.add(x, y))", [quiet], ops=["aten.cos"], cases=cases, verdict="warn")
    assert problem in failure(path)["detail"]


@pytest.mark.slow
def test_a_rewrite_may_be_more_accurate_than_the_original(rule):
    keys = {"match": "log(softmax(z, d))", "replace": "aten.log_softmax(z, d)"}
    assert "0 failed" in run("test", rule("aten.log(aten.softmax(aten.add(x, y), -1))", **keys)).stdout


def test_a_crash_of_the_search_fails_its_rule_and_keeps_the_other_results(rule, monkeypatch):
    monkeypatch.setattr("engine.authoring.tester.RuleTester.search", lambda *_: None)
    text = run("test", rule("aten.cos(aten.add(x, y))", ops=["aten.cos"], replace="aten.cos(-self)"), status=1).stdout
    assert "its test crashed in generated (AttributeError" in text and "1 passed, 1 failed" in text
