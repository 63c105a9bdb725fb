import json
import os
from pathlib import Path

from typer.testing import CliRunner

from engine.cli import app

ROOT = Path(__file__).parents[2]
POLICY = "examples/camera_policy.py:build"


def run(*args, status=0):
    result = CliRunner().invoke(app, [str(arg) for arg in args], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def run_json(*args, status=0):
    return json.loads(run(*args, "--format", "json", status=status).stdout)


def assert_snapshot(name, text):
    """UPDATE_SNAPSHOTS=1 writes them anew."""
    path = Path(__file__).parent / "snapshots" / name
    if os.environ.get("UPDATE_SNAPSHOTS"):
        path.write_text(text)
    assert text == path.read_text()
