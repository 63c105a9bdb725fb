"""What happens when coremltools or ExecuTorch is not the release that we know."""

import coremltools as ct
import pytest
import torch

from engine import EngineError, load_rules
from engine.backend.coreml import internals
from engine.driver.pipeline.selftest import check_libraries
from tests.models import export, lower, values

RULE = "rules: [{id: mine, summary: s, ops: [aten.cos], applies: {coremltools: '%s'}, verdict: %s}]"


@pytest.mark.parametrize(
    ("allowed", "version", "fires"),
    [
        ("<=9.0", "9.0.1", True),
        ("<=9.0", "10.0", True),
        ("<9.1", "9.0.1", True),
        ("<9.1", "9.1", False),
        ("<=8.3", "9.0", False),
    ],
)
def test_a_rule_stays_on_until_a_release_is_known_to_be_fixed(rule_file, monkeypatch, allowed, version, fires):
    monkeypatch.setattr(ct, "__version__", version)
    lowered = lower(export(lambda s, x: x.cos().sin(), values(4)), ["ios18", rule_file(RULE % (allowed, "cpu"))])
    assert lowered.on_cpu == ["cos"] * fires


def test_no_bundled_rule_turns_off_on_a_later_release(monkeypatch):
    monkeypatch.setattr(ct, "__version__", "99.0")
    later = internals.environment(18, "fp16")
    assert [rule.id for rule in load_rules() if not rule.spec.applies.fits_libraries(later)] == []


def test_a_retired_rule_loads_when_its_pass_is_gone(rule_file):
    repair = "repair, passes: {skip: [common::gone]}"
    assert (
        lower(export(lambda s, x: x.cos(), values(4)), ["ios18", rule_file(RULE % ("<9.0", repair))]).rules("repair")
        == set()
    )
    with pytest.raises(EngineError, match="unknown MIL pass"):
        load_rules(rule_file(RULE % (">=9.0", repair)))


def rename_a_private_name(patch):
    patch.setattr(internals, "TranscriptionContext", None)


def empty_the_registry(patch):
    patch.setattr(internals, "sanitize_op_kind", str.upper)


def bypass_the_hook(patch):
    patch.setattr(internals.InternalTorchIRNode, "from_exir_node", internals._stock_node)
    patch.setattr(internals, "hook_converter", lambda: None)


@pytest.mark.parametrize("change", [rename_a_private_name, empty_the_registry, bypass_the_hook])
def test_a_changed_library_fails_loudly_and_is_named(monkeypatch, change):
    program = export(lambda s, x: torch.nn.functional.gelu(x, approximate="tanh"), values(4))
    check_libraries.cache_clear()
    change(monkeypatch)
    with pytest.raises(EngineError, match=rf"coremltools {ct.__version__}, executorch 1\."):
        lower(program)


def test_the_test_conversion_runs_once():
    lower(export(lambda s, x: x.cos(), values(4)))
    before = check_libraries.cache_info().misses
    lower(export(lambda s, x: x.cos(), values(4)))
    assert check_libraries.cache_info().misses == before
