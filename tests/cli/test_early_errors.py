"""A mistake is told before the libraries that it does not concern are imported."""

import json
import subprocess
import sys

from engine.backend.coreml.early_errors import check_early
from engine.language.rules.loader import read_rules
from tests.cli.support import POLICY

SCRIPT = """
import json, sys
from typer.testing import CliRunner
from engine.cli import app
for arguments in json.loads(sys.argv[1]):
    result = CliRunner().invoke(app, arguments)
    loaded = [name for name in ("torch", "sympy", "executorch.exir", "coremltools") if name in sys.modules]
    print(json.dumps([result.exit_code, result.stderr, loaded]))
"""
BAD_OPTIONS = {
    f"check {POLICY} --ignore gelu": "'gelu-tanh'",
    f"check {POLICY} --rules ios17 --rules ios18 --fix-rule no-converter": "no optional conversion",
    f"check {POLICY} --fail-on cpu --allow gelu": "'gelu-tanh'",
    f"lower {POLICY} -o m.pte --weights int5": "no weight format",
    f"lower {POLICY} -o m.pte --weights int4 --rules ios17": "needs iOS 18",
    f"lower {POLICY} -o m.pte --weights int4 --max-size 1MB": "not both",
    f"report {POLICY} -o m.html --max-delegate-size big": "--max-delegate-size",
    f"verify {POLICY} --samples calls": "file.py:function",
    f"verify {POLICY} --samples gone.py:calls": "gone.py: no such file",
    f"verify {POLICY} --original gone.pt2": "gone.pt2: no such file",
    f"verify {POLICY} --stock --weights int8": "has no --weights",
    f"ane {POLICY} --chip Z9": "Z9",
    "ane gone.pte": "gone.pte: no such file",
    "explain gelu --model gone.py:build": "gone.py: no such file",
    "explain gelu --ignore gelu": "'gelu-tanh'",
    "export some/model -o folder --max-size big": "--max-size",
    "test --rule gelu": "'gelu-tanh'",
}
BAD_RULES = {
    "ops: [aten.cumsum], when: self.nummel > 1, verdict: cpu": "'numel'",
    "ops: [aten.cumsun], verdict: cpu": "'aten.cumsum'",
    "match: x * rsqrtt(y), verdict: cpu": "rsqrt'",
    "ops: [aten.cos], verdict: repair, convert: mil.sinn(x=self)": "'sin'",
    "ops: [aten.cos], verdict: repair, convert: mil.sin(y=self)": "unknown argument 'y'",
    "ops: [aten.cos], verdict: repair, replace: 'aten.sin(cast(slef))'": "'self'",
    "ops: [mil.linear], scope: mil, when: wieght.rank > 1, verdict: not_ane": "'weight'",
    "ops: [mil.linear], scope: mil, before: 'common::fuse_linear_bais', verdict: repair": "fuse_linear_bias",
}


def test_a_bad_option_needs_no_torch_and_a_bad_rule_only_torch(rule_file):
    commands = [text.split() for text in BAD_OPTIONS]
    for number, text in enumerate(BAD_RULES):
        path = str(rule_file(f"rules: [{{id: mine, summary: s, {text}}}]", f"{number}.yaml"))
        commands.append(["check", POLICY, "--rules", path] if number % 2 else ["test", path])
    done = subprocess.run([sys.executable, "-c", SCRIPT, json.dumps(commands)], capture_output=True, check=True)
    for (mistake, words), line in zip((BAD_OPTIONS | BAD_RULES).items(), done.stdout.splitlines(), strict=True):
        status, error, loaded = json.loads(line)
        assert (status, loaded) == (2, ["torch"] * (mistake in BAD_RULES)) and words in error, mistake


def test_the_early_check_refuses_nothing_that_may_be_right(rule_file):
    """The bundled rules use the whole language, and a model may register ops and passes of its own."""
    own = """
rules:
  - {id: custom-op, summary: s, ops: [not_loaded.op], when: strength > 1, verdict: cpu}
  - {id: custom-pass, summary: s, ops: [aten.sin], verdict: repair, passes: {add: ["mine::later"]}}
  - {id: dim-order, summary: s, ops: [aten.clone], when: dim_order is None, verdict: warn}
"""
    rules = read_rules(["ios18", rule_file(own)])
    assert check_early(rules, rules) is None
