import contextlib

import pytest

from engine.cli.lowering_options import LoweringOptions
from tests.cli.support import POLICY, ROOT, run

_POLICY_LOWERINGS = {}


@contextlib.contextmanager
def _lowering_the_policy_once():
    """Commands that ask for the same lowering of the camera policy get the one that the first of them made."""
    make = LoweringOptions.lowering

    def lowering(choices, programs, rules, explains=False):
        if (key := (repr(choices.given()), rules.target, explains)) not in _POLICY_LOWERINGS:
            _POLICY_LOWERINGS[key] = make(choices, programs, rules, explains)
        return _POLICY_LOWERINGS[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        patch.setattr(LoweringOptions, "lowering", lowering)
        yield


@pytest.fixture
def only_the_policy():
    """For a test that lowers no other model."""
    with _lowering_the_policy_once():
        yield


@pytest.fixture(autouse=True)
def _in_the_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The camera policy's plan at iOS 18, for every test that asks about it and is not about the lowering."""
    path = tmp_path_factory.mktemp("plans") / "plan.json"
    with _lowering_the_policy_once():
        run("lower", POLICY, "-o", path.with_suffix(".pte"), "--rules", "ios18", "--plan", path)
    return path


@pytest.fixture
def model_file(tmp_path):
    """A MODEL whose forward returns the given expression of `x`."""

    def write(expression, example="torch.linspace(-2, 2, 12).view(3, 4)"):
        path = tmp_path / "model.py"
        body = f"class M(torch.nn.Module):\n    def forward(self, x):\n        return {expression}\n"
        path.write_text(f"import torch\nprint('noise')\n{body}def build():\n    return M(), ({example},)\n")
        return f"{path}:build"

    return write
