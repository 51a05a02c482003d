"""The first release, installed from this repository's history."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers.programs import skip_or_fail

COMMIT = "5a3d10a"
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def first_release(tmp_path_factory):
    """The folder that it is installed in. A process runs it by having that first in `PYTHONPATH`."""
    source, installed = tmp_path_factory.mktemp("release-source"), tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "x", "-C", source], input=archive_of(COMMIT), check=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "--no-deps", "--target", installed, source], check=True)

    where = [sys.executable, "-c", "import servicebus; print(servicebus.__file__)"]
    found = subprocess.check_output(where, cwd=installed.parent, env=os.environ | {"PYTHONPATH": installed})
    assert Path(found.decode()).is_relative_to(installed), "Today's code would run in the release's place."
    return installed


def archive_of(commit):
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        skip_or_fail(f"This checkout lacks the release's commit {commit} (git fetch --unshallow brings it)")
    return archive.stdout
