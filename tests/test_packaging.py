"""The package works once installed, away from this checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    ours = ("PYTHONPATH", "GIT_", "SERVICEBUS_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(target, *arguments):
    pip = [sys.executable, "-m", "pip", "--python", target / "bin" / "python", "--disable-pip-version-check"]
    run(*pip, "install", "--no-compile", *arguments, cwd=target)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit, so that changes are tested before they are committed."""
    copy = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "servicebus", copy / "servicebus")
    for file in ROOT.iterdir():
        if file.is_file() and file.name != ".git":
            shutil.copy(file, copy)
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", *settings, "commit", "--message", "Snapshot", cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", repository, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture
def environment(tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    return tmp_path / "venv"


def assert_demo_runs_from(environment, *options):
    elsewhere = environment.parent / "elsewhere"
    elsewhere.mkdir()
    source = run(
        environment / "bin" / "python", "-c", "import servicebus as s; print(s.__file__)", cwd=elsewhere
    )
    assert Path(source).is_relative_to(environment)

    report = json.loads(
        run(environment / "bin" / "servicebus", "demo", "--orders=10", "--json", *options, cwd=elsewhere)
    )

    assert (report["ok"], report["orders"]) == (True, 10)
    assert list(elsewhere.iterdir()) == []


def test_the_wheel_ships_the_package_alone_and_marks_it_typed(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if ".dist-info/" not in name]

    assert "servicebus/py.typed" in names
    assert {name.split("/")[0] for name in names} == {"servicebus"}


def test_the_wheel_has_every_file_of_the_dashboards_pages(wheel):
    files = (ROOT / "servicebus/dashboard/static").rglob("*.*")
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if name.startswith("servicebus/dashboard/static/")}

    assert "servicebus/dashboard/static/index.html" in shipped
    assert shipped == {file.relative_to(ROOT).as_posix() for file in files}


def test_the_wheel_runs_the_demo_with_only_its_declared_dependencies(wheel, environment):
    install(environment, wheel)

    assert_demo_runs_from(environment)


def test_the_extras_bring_all_that_their_servers_need(wheel, environment, redis_url, postgres_url):
    install(environment, f"{wheel}[redis,postgres]")

    assert_demo_runs_from(environment, "--transport", redis_url, "--store", postgres_url)


def test_an_install_from_a_git_url_runs_the_demo(repository, environment):
    install(environment, "--no-deps", f"git+{repository.as_uri()}")
    # The wheel's test proves the dependencies. Borrowing them here saves installing them again.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    assert_demo_runs_from(environment)
