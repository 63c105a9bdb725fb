"""A folder that e2dcfa2 wrote, of a tiny Mistral with Core ML state and one token a call. It is never regenerated."""

import zipfile
from pathlib import Path

import engine
from tests.runtime.conftest import simulator  # noqa: F401


def test_a_released_folder_runs_with_its_checks(tmp_path, simulator):  # noqa: F811
    zipfile.ZipFile(Path(__file__).parent / "e2dcfa2/folder.zip").extractall(tmp_path)
    assert engine.run_checks(tmp_path / "model.pte", tmp_path / "model.checks").passed
    assert engine.run(tmp_path, "Hello", max_new_tokens=8).tokens == [106, 67, 211, 43, 144, 57, 98, 67]
