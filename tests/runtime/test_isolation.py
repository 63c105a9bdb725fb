"""Child processes: how they start on macOS, and what SIGTERM leaves."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from engine.runtime.execution.isolation import ChildCrashed, in_child
from tests.cli.support import ROOT

# `engine run` on a file whose run makes a temporary folder, starts a program, and says that it is ready.
COMMAND = """
import os, subprocess, sys, tempfile
from engine.cli import main, run

def work(*arguments):
    tempfile.mkdtemp()
    script = f"echo {os.getpid()} $$ > {sys.argv[2]}.ready; exec sleep 60"
    subprocess.run(["sh", "-c", script])

run._call_methods = work
main()
"""


def test_macos_starts_a_child_without_a_fork(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.delattr(os, "fork")
    assert in_child(os.getppid) == os.getpid()
    with pytest.raises(ValueError, match="invalid literal"):
        in_child(functools.partial(int, "x"))
    with pytest.raises(ChildCrashed, match="exit status 3"):
        in_child(functools.partial(os._exit, 3))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_sigterm_leaves_no_folder_and_no_child(tmp_path):
    (file := tmp_path / "model.pte").touch()
    os.mkfifo(ready := tmp_path / "model.pte.ready")
    (temporary := tmp_path / "temporary").mkdir()
    environment = os.environ | {"TMPDIR": str(temporary)}
    with subprocess.Popen([sys.executable, "-c", COMMAND, "run", file], cwd=ROOT, env=environment) as command:
        children = ready.read_text().split()
        assert list(temporary.iterdir())
        command.terminate()
    assert command.returncode == 143 and not list(temporary.iterdir())
    states = [path.read_text().split()[2] for pid in children if (path := Path("/proc", pid, "stat")).exists()]
    assert set(states) <= {"Z"}


def test_sigterm_ends_a_command_whose_library_swallows_the_exit():
    script = """
import signal, time
from engine.runtime.execution.isolation import exit_on_termination

exit_on_termination()
try:
    signal.raise_signal(signal.SIGTERM)
except BaseException:
    pass
time.sleep(20)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 143
