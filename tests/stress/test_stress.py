"""A short run of each scenario but the soak, whose figures need minutes to mean anything."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("scenario", "rounds"), [("kills", 12), ("clients", 15), ("damage", 20), ("calls", 1500), ("readers", 500)]
)
def test_short_seeded_run_finds_nothing(pytestconfig, scenario, rounds):
    command = [sys.executable, "-m", "tests.stress", "--scenario", scenario, "--rounds", str(rounds), "--seed", "1"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "found nothing wrong" in done.stdout
