"""Finding or installing a server's program, and choosing its ports."""

import fcntl
import os
import random
import shutil
import socket
import subprocess
from collections import deque
from pathlib import Path

INSTALLED = Path(__file__).parents[2] / ".servers"
_MOST_CLAIMS = 100
_claims = deque()

forbidden = False
"""Set in the quick run, which must pass on a machine that has no servers."""


class MissingProgram(Exception):
    """The program is not on PATH and cannot be installed."""


def find_program(name, package, *, folder=None):
    """The program from PATH, else from conda-forge. A `folder` asks for that exact package."""
    check_allowed()
    if folder is None and (found := shutil.which(name)):
        return Path(found)
    prefix = INSTALLED / (folder or package)
    program = prefix / "bin" / name
    INSTALLED.mkdir(exist_ok=True)
    with (INSTALLED / "install.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not program.exists():
            if not shutil.which("micromamba"):
                raise MissingProgram(f"{name} is not on PATH, nor is micromamba to install it")
            create = ["micromamba", "create", "--yes", "--quiet", "--prefix", prefix]
            subprocess.run([*create, "--override-channels", "-c", "conda-forge", package], check=True)
    return program


def check_allowed():
    assert not forbidden, "`make test` starts no server or browser. Mark this test with pytest.mark.slow."


def free_port():
    # Below the range that outgoing connections use, so a restarted server finds its port still free.
    while True:
        if claim_port(port := random.SystemRandom().randrange(10_000, 32_000)):
            return port


def claim_port(port):
    """The UDP port of the same number keeps other tests off it, while its server starts or is down."""
    claim = socket.socket(type=socket.SOCK_DGRAM)
    try:
        claim.bind(("127.0.0.1", port))
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
    except OSError:
        claim.close()
        return False
    _claims.append(claim.detach())
    if len(_claims) > _MOST_CLAIMS:
        os.close(_claims.popleft())
    return True


def skip_or_fail(missing):
    import pytest

    if os.environ.get("CI"):
        pytest.fail(f"{missing}, and CI may not skip", pytrace=False)
    pytest.skip(str(missing))
