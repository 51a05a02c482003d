"""The FastAPI and Django shops, run as their README says."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest

from tests.outbox.callers import column, waiting
from tests.servers.programs import free_port
from tests.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("server", ["sqlite", "postgres"])
@pytest.mark.parametrize("shop", ["fastapi_shop", "django_shop"])
def test_an_order_is_saved_and_its_saga_started(shop, server, tmp_path, request):
    env = {name: value for name, value in os.environ.items() if not name.startswith("SERVICEBUS_")}
    url = f"sqlite:///{tmp_path}/shop.db" if server == "sqlite" else request.getfixturevalue("postgres_url")
    here = {"cwd": tmp_path, "env": env | {"DATABASE_URL": url, "PYTHONPATH": str(Path(__file__).parents[2])}}
    port = free_port()

    def run(*arguments):
        return subprocess.check_output([sys.executable, "-m", *arguments], **here)

    def start(*arguments):
        process = stack.enter_context(subprocess.Popen([sys.executable, "-m", *arguments], **here))
        stack.callback(process.terminate)

    def answers():
        with suppress(httpx.TransportError):
            return web.get("/")

    with ExitStack() as stack:
        web = stack.enter_context(
            httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30)
        )
        if shop == "django_shop":
            run("samples.django_shop", "migrate", "--run-syncdb")
            start("samples.django_shop", "runserver", "--noreload", str(port))
        else:
            start("uvicorn", "samples.fastapi_shop.app:app", "--port", str(port))
        wait_until(answers, within=60)

        # Before any worker has run.
        posts = [web.post("/orders", json={"order_id": "A-17", "cents": cents}) for cents in (4200, 1, -1)]
        assert [post.status_code for post in posts] == [201, 409, 422]
        assert column(url, "django_shop_order" if shop == "django_shop" else "orders") == ["A-17"]
        assert len(waiting(url)) == 1

        start(
            *["samples.django_shop"] * (shop == "django_shop"), "servicebus", "run", f"samples.{shop}.orders"
        )
        orders = "servicebus_sagas WHERE data_type LIKE '%.Order' AND data_type NOT LIKE 'servicebus:%'"
        [saga] = wait_until(lambda: column(url, orders, "CAST(document AS text)"), within=60)
        assert json.loads(saga).items() >= {"correlationId": "A-17", "cents": 4200}.items()
        if shop == "fastapi_shop":
            shown = {"cents": 4200, "status": "awaiting payment", "invoice": 1}
            assert web.get("/orders/A-17").json() == shown
        # The one URL holds the queues too.
        assert {file.name for file in tmp_path.glob("*.db")} <= {"shop.db"}
        if server == "postgres":
            assert shop in column(url, "servicebus_queues", "name")
