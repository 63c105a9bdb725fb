"""Runs the MIL op tests that ship in the coremltools wheel, with our interpreter in place of Core ML.

Apple wrote their expected values for real Core ML. Each test function has up to thousands of parameter
sets, so a seeded sample of each is run. They are converted at float32, where the tests' own tolerances are tight. A
program that has float16 values even so is compared with our tolerance for float16.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import os
import random
import re
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import coremltools as ct
import numpy as np
import pytest
import torch

from engine import hooks
from engine.backend.coreml.packages import read_package
from engine.errors import first_line
from engine.numerics.interpreter.execution import Interpreter, NotChecked
from engine.numerics.tolerance import Tolerance
from engine.terminal import table

TESTS = Path(ct.__file__).parent / "converters/mil/mil/ops/tests"
OUTCOMES = AGREES, DIFFERS, NO_KERNEL, NO_PREDICTION = "agree", "differ", "not implemented", "make no prediction"
# Why the two are known to differ, by a pattern for the test's id followed by its error.
KNOWN = {
    r"test_ios17_invalid_indices.* is outside": "MIL leaves an index out of range undefined, and we refuse it",
    r"LocalResponseNorm::test_builder_to_backend_smoke": "it takes dim 0 for the channels, against the op's definition",
    r"iOS15/.*TestResample.* AssertionError$": "the values agree, but it also counts the casts to float16",
}


class InterpreterPlugin:
    """A pytest plugin that samples the tests, answers their predictions, and records each test's outcome."""

    def __init__(self, per_test: int, seed: int) -> None:
        self.per_test, self.seed = per_test, seed
        self.outcomes: dict[str, tuple[str, str]] = {}
        self._interpreters: dict[Any, Interpreter] = {}

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        groups = defaultdict(list)
        for item in items:
            backend = getattr(item, "callspec", None) and item.callspec.params.get("backend")
            if getattr(backend, "precision", "fp32") == "fp32":
                groups[item.nodeid.partition("[")[0]].append(item)
        items[:] = [
            item
            for name, group in groups.items()
            for item in random.Random(f"{self.seed} {name}").sample(group, min(self.per_test, len(group)))
        ]

    def pytest_collection_finish(self) -> None:
        gc.freeze()  # Each conversion collects garbage, and would scan all the collected tests.

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: Any) -> Iterator[None]:
        from coremltools.converters.mil.mil.ops.tests import testing_utils  # It reads the variables that main() sets.

        np.random.seed(self.seed)
        self._interpreters, self._test = {}, item.nodeid
        with (
            hooks.patched(testing_utils, "testing_utils.compare_backend", self.compare),
            hooks.patched(ct.models.MLModel, "MLModel.predict", lambda model, data, **_: self.predict(model, data)),
            hooks.patched(ct.models.MLModel, "MLModel.make_state", lambda model: "kept by the interpreter"),
        ):
            try:
                yield
            except NotChecked as error:
                self.outcomes[item.nodeid] = NO_KERNEL, str(error)
            except (Exception, pytest.skip.Exception, pytest.xfail.Exception) as error:
                failed = self._interpreters and not isinstance(error, pytest.skip.Exception | pytest.xfail.Exception)
                self.outcomes[item.nodeid] = DIFFERS if failed else NO_PREDICTION, first_line(error, 150)
            else:
                self.outcomes[item.nodeid] = AGREES if self._interpreters else NO_PREDICTION, ""

    def predict(self, model: Any, data: dict[str, Any]) -> dict[str, np.ndarray]:
        """Runs the saved package, as `verify` does."""
        if model.get_spec().WhichOneof("Type") != "mlProgram":
            pytest.skip("it is not an ML program")
        if model not in self._interpreters:
            self._interpreters[model] = Interpreter(read_package(Path(model.package_path))["main"].function)
        inputs = {name: torch.from_numpy(np.array(value, np.float32, ndmin=1)) for name, value in data.items()}
        names = [output.name for output in model.get_spec().description.output]
        return {name: value.numpy() for name, value in zip(names, self._interpreters[model].run(inputs), strict=True)}

    def compare(
        self, mlmodel: Any, input_key_values: Any, expected_outputs: Any, dtype: str, atol: float, rtol: float, **_: Any
    ) -> None:
        if not expected_outputs:
            return
        found = self.predict(mlmodel, input_key_values)
        # The tests' own tolerance for float16 is 0.5, which would hide a wrong formula.
        narrow = dtype == "fp16" or "fp16" in str(mlmodel._mil_program) or "float16" in self._test
        tolerance = Tolerance("fp16", reference="the test") if narrow else Tolerance("fp32", atol, rtol, "the test")
        for (name, expected), got in zip(expected_outputs.items(), found.values(), strict=True):
            want = torch.from_numpy(np.array(expected, np.float64, ndmin=1))  # Core ML has no outputs of rank 0.
            got = torch.from_numpy(np.array(got, np.float64, ndmin=1))
            difference = tolerance.compare(got, want)
            assert difference.passed, f"{name}: {difference.problem}"


def run_tests(per_test: int, seed: int, paths: list[str], keyword: str = "") -> dict[str, tuple[str, str]]:
    """Each sampled test's outcome, with its error."""
    os.environ |= {"PYMIL_TEST_TARGETS": "mlprogram", "INCLUDE_MIL_FP32_UNIT_TESTS": "1"}
    plugin = InterpreterPlugin(per_test, seed)
    options = ["-c", os.devnull, f"--rootdir={TESTS}", "-p", "no:cacheprovider", "--assert=plain", "-k", keyword]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.redirect_stdout(sys.stderr):
        status = pytest.main([*options, "-qq", "--disable-warnings", *(str(TESTS / each) for each in paths)], [plugin])
    if status != pytest.ExitCode.OK:
        raise SystemExit(f"pytest could not run coremltools' tests: {status!r}")
    return plugin.outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", default=[""], help="such as iOS17 or iOS14/test_pool.py; default: all")
    parser.add_argument("--per-test", type=int, default=3, help="parameter sets to draw for each test function")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-k", default="", help="as for pytest")
    parser.add_argument("--verbose", action="store_true", help="also list the tests that could not be run, and why")
    args = parser.parse_args()
    torch.set_num_threads(1)
    outcomes = run_tests(args.per_test, args.seed, args.paths, args.k)
    unexplained = 0
    for test, (outcome, error) in outcomes.items():
        known = next((reason for part, reason in KNOWN.items() if re.search(part, f"{test} {error}")), None)
        unexplained += outcome == DIFFERS and not known
        if outcome == DIFFERS or (args.verbose and error):
            print(outcome, re.sub(r"compute_unit=.*?>\)-?", "", test, count=1), known or error, sep="\t")
    counts = Counter(outcome for outcome, _ in outcomes.values())
    print(table([[outcome, f"{counts[outcome]:,}"] for outcome in OUTCOMES]))
    return int(unexplained > 0 or not counts[AGREES])


if __name__ == "__main__":
    sys.exit(main())
