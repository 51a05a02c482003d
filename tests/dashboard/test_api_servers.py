"""An operator's night on real servers."""

import pytest

from servicebus.dashboard.routing import BASE
from tests.dashboard.api_client import at, client_of
from tests.dashboard.api_shop import checkout, shop

STACKS = {"rabbitmq+mongodb": ("amqp_url", "mongo_url"), "postgresql": ("postgres_url", "postgres_url")}
KEY = "A/é 100%"


@pytest.fixture(params=STACKS)
def urls(request):
    return dict(zip(("transport", "store"), map(request.getfixturevalue, STACKS[request.param]), strict=True))


async def test_a_stuck_order_is_found_mended_and_seen_to_complete(urls):
    worker = shop(**urls)
    async with worker.consuming(), client_of(shop(**urls)) as api:
        for key, amount in ((KEY, 1), ("B", 1), (KEY, -5), ("B", -1), ("B", -2)):
            await api.add(key, amount=amount)
        [group] = (await api.until("/poison/groups", lambda it: it["total"] == 3))["groups"]
        await api.reached("Order", "B")
        [entry] = (await api.reached("Order", KEY))["poisoned"]["entries"]
        found = await api.get("/instances", key_prefix="A/", status="open")
        assert ([it["key"] for it in found["items"]], found["total"]) == ([KEY], 1)
        second = await api.get("/instances", limit=1, offset=1, count=True)
        assert (len(second["items"]), second["total"], second["next"]) == (1, 2, None)

        await api.post(at("Order", KEY, "/signal"), {"name": "note", "payload": {"text": "<b>\0"}})
        await api.post(f"/poison/{entry['entry']}/retry", {"body": '{"Amount": 5, "Then": "complete"}'})
        assert (await api.reached("Order", KEY, status="completed"))["state"] == {
            "total": "6",
            "note": "<b>\0",
        }
        assert len((await api.get(at("Order", KEY, "/history")))["entries"]) == 3

        for action in ("retry", "discard"):  # They fail again.
            await api.until("/poison", lambda it: it["total"] == 2 and not it["stale"])
            job = await api.post(f"/poison/{action}", {"handler": group["handler"]}, 202)
            job = await api.until(f"/jobs/{job['id']}", lambda it: it["state"] != "running")
            assert (job["state"], job["done"]) == ("done", 2)
        await api.post(at("Order", "B", "/cancel"), {"reason": "Fraud"})

        await worker.workflow(checkout).start("C", {})
        halted = await api.reached("checkout", "C", status="manual_intervention")
        assert halted["waiting_for"] == halted["workflow"]["waiting_for"]
        assert halted["waiting_for"].startswith("It waits for a person to decide")
        await api.post(at("checkout", "C", "/actions/settle"), {"reason": "Paid", "verdict": "succeeded"})

        seen = await api.get("/overview")
        assert not any(it["problem"] for part in ("queues", "sagas", "timeouts") for it in seen[part])
        counts = {it["saga"]: it["by_status"] for it in seen["sagas"]}
        assert counts["shop.Order"] == {"completed": 1, "cancelled": 1}
        assert counts["shop.checkout"] == {"completed": 1}
        assert seen["queues"][-1] == {"name": "errors", "role": "poison", "depth": 0, "problem": None}

        for odd in ("\0", "$ne", "'", "\U0010ffff", "\n", "é" * 1024):
            answers = [
                *(
                    api.http.get(f"{BASE}/instances", params={it: odd})
                    for it in ("key", "key_prefix", "status")
                ),
                *(api.http.get(BASE + at("Order", odd, rest)) for rest in ("", "/history")),
                api.http.post(BASE + at("Order", odd, "/cancel"), json={"reason": odd}),
                api.http.post(BASE + at("checkout", odd, "/actions/pause"), json={"reason": odd}),
                api.http.post(BASE + at("checkout", "C", "/actions/pause"), json={"reason": odd}),
                api.http.post(f"{BASE}/publish", json={"type": "Add", "to": odd}),
            ]
            for answer in [await it for it in answers]:
                assert answer.status_code < 500, (answer.url, answer.text)
