import pytest


@pytest.fixture(autouse=True)
def _no_host_name(monkeypatch):
    """A heartbeat would put this machine's name in a record."""
    monkeypatch.setattr("socket.gethostname", lambda: "worker")
