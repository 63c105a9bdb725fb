"""A corpus of wrong rules. No change to the check of rewrites may let one of them through."""

from pathlib import Path

import pytest
import yaml

from engine import RulesPartitioner, load_rules
from engine.authoring.examples.builder import BuiltExample
from engine.authoring.tester import Generation, RuleTester
from engine.backend.coreml import specs
from engine.driver.pipeline.lowering import Lowering

CORPUS = yaml.safe_load(Path(__file__).with_name("wrong_rules.yaml").read_text())


@pytest.fixture
def rules(name, rule_file):
    """Its second example has the inputs that it is wrong on."""
    keys = dict(CORPUS[name])
    example, wrong_on = keys.pop("example"), keys.pop("wrong_on", {})
    spec = {"id": name, "summary": "s", "verdict": "repair", **keys, "examples": [example, example | wrong_on]}

    def load(count):
        text = yaml.safe_dump({"format": 3, "rules": [spec | {"examples": spec["examples"][:count]}]})
        return load_rules(["ios18", rule_file(text)])

    return load


@pytest.mark.parametrize("name", CORPUS)
def test_generated_programs_show_the_fault(name, rules):
    own = rules(1)
    tester = RuleTester(own, Generation())
    found = next(tester.search(own[name], tester.coverage(own[name])).failures())
    assert found.result.mismatch and not found.result.mismatch.is_error


@pytest.mark.parametrize("name", [name for name, keys in CORPUS.items() if "wrong_on" in keys])
def test_a_lowering_leaves_it_out(name, rules):
    own = rules(2)
    example = BuiltExample(own[name], 1)
    partitioner = RulesPartitioner(own, compile_specs=specs.specs_for(example.precision))
    Lowering({"forward": example.export()}, partitioner).edge  # noqa: B018
    kinds = {f.kind for node in partitioner.plan.nodes for f in node.findings if f.rule == name}
    assert kinds == {"repair_rejected"}
