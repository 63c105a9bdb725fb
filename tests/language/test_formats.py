"""Which definitions a file can name in format 3, and how files of formats 1 and 2 are migrated."""

import pytest
import torch

from engine import RuleError, load_rules
from engine.authoring.docgen.schemas import check_against_schema
from tests.models import export, lower, values


def refusing(when, format=3, head="", id="mine"):
    return f"format: {format}\n{head}\nrules: [{{id: {id}, summary: s, ops: [aten.mul], when: '{when}', verdict: cpu}}]"


def refused(*rules):
    program = export(lambda s, x, y: x * y, values(2, 3), values(3))
    return lower(program, ["ios18", *rules], trial=False).rules("cpu")


@pytest.mark.parametrize(
    ("when", "name"),
    [("factor.numel > 1", "factor"), ("node.op in VIEWS", "VIEWS"), ("node.op in MIL_COSTLY", "MIL_COSTLY")],
)
def test_only_an_old_file_can_name_what_a_bundled_file_keeps_to_itself(rule_file, when, name):
    with pytest.raises(RuleError, match=f"unknown .*'{name}'"):
        load_rules(["ios18", rule_file(refusing(when))])
    assert "mine" in load_rules(["ios18", rule_file(refusing(when, format=2))])


@pytest.mark.parametrize("format", [1, 2, 3])
def test_every_file_can_name_the_shared_definitions(rule_file, format):
    assert refused(rule_file(refusing("len(tensors_used) == 3", format))) == {"mine"}


def test_two_files_may_give_one_name_different_meanings(rule_file):
    first = rule_file(refusing("size == 6", head="let: {size: self.numel}", id="first"), "first.yaml")
    second = rule_file(refusing("size == 3", head="let: {size: other.numel}", id="second"), "second.yaml")
    assert refused(first, second) == {"first", "second"}


@pytest.mark.parametrize(("defining", "naming"), [(3, 3), (3, 2), (2, 3)])
def test_a_definition_does_not_cross_an_include(rule_file, defining, naming):
    rule_file(f"format: {defining}\nlet: {{size: self.numel}}", "names.yaml")
    with pytest.raises(RuleError, match="'size'"):
        load_rules(rule_file(refusing("size > 1", naming, "include: [names.yaml]")))


def test_old_files_share_their_definitions_and_shadow_the_bundled_ones(rule_file):
    names = rule_file("let: {factor: self}", "names.yaml")
    assert refused(rule_file(refusing("factor.numel == 3", format=2))) == {"mine"}
    assert refused(names, rule_file(refusing("factor.numel == 6", format=2))) == {"mine"}
    with pytest.raises(RuleError, match="factor is already defined"):
        load_rules(rule_file("include: [names.yaml]\nlet: {factor: other}"))


OLD_NAME = """format: %d
rules:
  - id: mine
    summary: summed around(one dim)
    ops: [aten.sum.dim_IntList]
    when: self.rank == 4
    verdict: repair
    replace: reshape(aten.sum(around(self, dim), [1]), result.shape)
"""


def test_an_old_file_may_call_a_function_by_its_old_name(rule_file):
    path = rule_file(OLD_NAME % 2)
    assert load_rules(path)["mine"].spec.summary == "summed around(one dim)"
    assert "mine" in lower(export(lambda s, x: torch.sum(x, [2]), values(2, 3, 4, 5)), ["ios18", path]).rules("repair")
    with pytest.raises(RuleError, match="around"):
        load_rules(rule_file(OLD_NAME % 3))


@pytest.mark.parametrize("key", ["unless_converted: true", "rewrite: {other: self}"])
def test_only_an_old_file_may_have_the_old_keys(rule_file, key):
    old = load_rules(rule_file(refusing("True", format=1).replace("verdict", f"{key}, verdict")))
    check_against_schema(old.files)  # `engine test` does this.
    assert old["mine"].spec.when != "True"
    with pytest.raises(RuleError, match="unknown key"):
        load_rules(rule_file(refusing("True").replace("verdict", f"{key}, verdict")))
