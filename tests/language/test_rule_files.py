import time

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from engine import EngineError, RuleError, load_rules
from engine.authoring.docgen.schemas import check_against_schema
from engine.errors import LimitError
from engine.graph import ops
from engine.language.rules.loader import PACKS, read_rules
from engine.language.rules.paths import BUNDLED

RULE = """\
rules:
  - id: mine
    summary: no wide cosines
    ops: [aten.cos]
    when: self.numel > 4
    verdict: cpu
    reason: it has {self.numel} elements
"""


@pytest.mark.parametrize(
    ("old", "new", "place", "words"),
    [
        ("aten.cos", "aten.coss", "4:11", ["unknown op", "'aten.cos'"]),
        ("self.numel >", "slef.numel >", "5:11", ["unknown argument", "'self'"]),
        ("self.numel >", "self.numl >", "5:16", ["unknown fact", "'numel'"]),
        ("self.numel > 4", "self.dtype == 'flaot32'", "5:25", ["unknown dtype", "'float32'"]),
        ("self.numel > 4", ">-\n      self.rank > 1\n      and self.shap == []", "7:16", ["'shape'"]),
        ("self.numel > 4", "node.op == 'aten.coz'", "5:22", ["unknown op"]),
        ("self.numel > 4", "self.numel", "5:11", ["true or false"]),
        ("self.numel > 4", "[i for i in inputs]", "5:11", ["quotes"]),
        ("self.numel > 4", "self.numel >", "5:22", ["bad expression"]),
        ("{self.numel}", "{self.size}", "7:26", ["unknown fact"]),
        ("verdict:", "verdcit:", "6:5", ["unknown key", "'verdict'"]),
        ("cpu", "cpus", "6:14", ["'cpu'"]),
        ("cpu", "repair", "2:5", ["needs convert"]),
        ("cpu", "repair\n    convert: mil.coss(x=self)", "7:18", ["unknown op mil.coss", "'cos'"]),
        ("cpu", "repair\n    convert: mil.cos(y=self)", "7:22", ["unknown argument 'y'"]),
        ("cpu", "repair\n    passes: {skip: [fuse_conv_scale]}", "7:21", ["common::fuse_conv_scale"]),
        ("    verdict", "    when: true\n    verdict", "6:5", ["duplicate key 'when'", "line 5"]),
        ("elements\n", "elements\n" + RULE.removeprefix("rules:\n"), "8:9", ["duplicate id 'mine'"]),
        ("rules:", "format: 4\nfuture: 1\nrules:", "1:9", ["newer"]),
        ("rules:", "target: 17.4\nrules:", "1:9", ["'17.4' is not", "iOS17"]),
        ("rules:", "include: [mine.yaml]\nrules:", "1:11", ["include cycle"]),
        ("rules:", "include: [ios81]\nrules:", "1:11", ["'ios18'"]),
        ("rules:", "include: [none/*.yaml]\nrules:", "1:11", ["matches no file"]),
        ("no wide cosines", "!!python/object/apply:os.getcwd []", "3:14", ["tags"]),
        ("    summary", "\tsummary", "3:1", ["not valid YAML"]),
    ],
)
def test_a_mistake_is_reported_at_its_place(rule_file, old, new, place, words):
    path = rule_file(RULE.replace(old, new, 1))
    with pytest.raises(RuleError) as caught:
        load_rules(path)
    assert str(caught.value).startswith(f"{path}:{place}: ")
    assert all(word in str(caught.value) for word in words), caught.value


@pytest.mark.parametrize("target", ["iOS18", "ios18", "18", "'18'", "iOS 18", "18.0"])
@pytest.mark.parametrize("save", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_files_load_alike_however_they_are_saved(rule_file, target, save):
    rules = load_rules(rule_file(save(f"target: {target}\n" + RULE.replace("no wide cosines", "größer – 大"))))  # noqa: RUF001
    assert (rules.target, rules["mine"].spec.summary, rules["mine"].spec.when) == (18, "größer – 大", "self.numel > 4")  # noqa: RUF001


def test_yaml_traps_keep_their_text(rule_file):
    text = RULE.replace("mine", "no").replace(
        "    when", "    applies: {coremltools: 9.10, ios: '>=iOS17.4'}\n    when"
    )
    applies = load_rules(rule_file(text))["no"].spec.applies
    assert (applies.coremltools, applies.ios) == ("==9.10", ">=17.4")


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (RULE.encode("utf-16"), "UTF-8"),
        (b"", "empty"),
        (b"- 1", "mapping"),
        (b"a: 1\n---\nb: 2", "several"),
        ("rules:\n\t- id: x", "not tabs"),
        ("format:\xa01\nrules: []", "no-break"),
        ("```yaml\nformat: 1", "'`'"),
    ],
)
def test_an_unreadable_file_names_the_cause(rule_file, data, words):
    with pytest.raises(RuleError, match=words):
        load_rules(rule_file(data))


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 8}]\n" for i in range(20))


@pytest.mark.parametrize("text", [BOMB, "a: " + "[ \n" * 300_000, "#" * 2_000_000], ids=["aliases", "nesting", "size"])
def test_a_file_past_a_limit_is_refused_at_once(rule_file, text):
    path, start = rule_file(text), time.process_time()
    with pytest.raises(LimitError, match=r"mine\.yaml"):
        read_rules(path)
    assert time.process_time() - start < 2


def test_only_yaml_files_can_be_included(rule_file):
    rule_file("private: words", "notes.txt")
    with pytest.raises(RuleError, match=r"only \.yaml") as caught:
        load_rules(rule_file("include: [notes.txt]"))
    assert "private" not in str(caught.value)


PIECES = st.sampled_from(
    [
        *"[]{}:,-&*!|>'\"#%?\n\t\0",
        "  ",
        "<<: ",
        "null",
        "1e999",
        "ops: ",
        "cases: ",
        "let: ",
        "\ninclude: ",
        "\nformat: ",
        "\ntarget: ",
        "applies: ",
    ]
)


@settings(
    max_examples=1200, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(
    st.lists(
        st.tuples(st.integers(0, len(RULE)), st.integers(0, 12), st.one_of(PIECES, st.text(max_size=3))), max_size=3
    )
)
def test_only_our_own_error_comes_out_of_the_loader(rule_file, edits):
    text = RULE
    for start, length, insert in edits:
        text = text[:start] + insert + text[start + length :]
    try:
        assert len(load_rules(rule_file(text))) <= 1
    except RuleError as error:
        assert "mine.yaml" in str(error)


def test_packs_by_name_and_by_path_outside_a_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for pack in PACKS:
        assert load_rules(f"rules/{pack}.yaml").target == load_rules(pack).target == int(pack[3:])


def test_a_later_rule_replaces_an_earlier_one(rule_file):
    mine = RULE.replace("id: mine", "id: gelu-tanh")
    for rules in (["ios18", rule_file(mine)], rule_file("include: [ios18]\n" + mine, "pack.yaml")):
        loaded = load_rules(rules)
        assert (loaded["gelu-tanh"].spec.ops, len(loaded), loaded.target) == (
            ["aten.cos"],
            len(load_rules("ios18")),
            18,
        )


def test_two_targets_are_an_error_that_names_both():
    with pytest.raises(EngineError, match=r"iOS17.*iOS18"):
        load_rules(["ios17", "ios18"])


def test_bundled_files_name_the_schema_and_pass_it():
    check_against_schema(load_rules("ios18").files)
    for path in BUNDLED.rglob("*.yaml"):
        named = path.read_text().splitlines()[0].partition("$schema=")[2]
        assert (path.parent / named).is_file(), path


def test_an_op_that_is_registered_after_a_failed_lookup_is_found():
    with pytest.raises(ValueError, match="unknown op"):
        ops.resolve("late.twice")
    torch.library.custom_op("late::twice", mutates_args=(), schema="(Tensor x) -> Tensor")(lambda x: x * 2)
    assert ops.resolve("late.twice") == {"late.twice.default"}
