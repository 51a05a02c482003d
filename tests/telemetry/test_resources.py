"""What tells one worker's series from another's, and which broker they speak of."""

import json

import pytest

from tests.core.counting import Open, bus_with, counter
from tests.waiting import eventually, wait_until

# Each worker writes down its resource, and the attributes of one of its series.
APP = """
import json, os, pathlib
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.resources import Resource
from servicebus import Bus
from dataclasses import dataclass

reader = InMemoryMetricReader()
metrics.set_meter_provider(MeterProvider([reader], resource={resource}))
bus = Bus("shop")

@dataclass
class Look:
    pass

@bus.handler
async def look(message: Look, context):
    if data := reader.get_metrics_data():
        [found] = data.resource_metrics
        for metric in found.scope_metrics[0].metrics:
            if metric.name == "messaging.client.consumed.messages":
                series = [dict(found.resource.attributes), dict(metric.data.data_points[0].attributes)]
                pathlib.Path(f"{{os.getpid()}}.tmp").write_text(json.dumps(series))
                os.rename(f"{{os.getpid()}}.tmp", f"{{os.getpid()}}.json")
    context.send(Look())
"""


def series_of_two_workers(project, resource):
    (project.path / "app.py").write_text(APP.format(resource=resource))
    service = project.start("--workers", "2")
    for _ in range(2):
        project.send("Look")
    wait_until(lambda: len(list(project.path.glob("*.json"))) == 2, within=60)
    assert service.stop() == 0
    return [json.loads(file.read_text()) for file in project.path.glob("*.json")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "prefix"), [("team=a%2Cb,", ""), ("service.instance.id=pod,team=a%2Cb", "pod-")]
)
def test_each_worker_has_a_resource_of_its_own(project, given, prefix):
    project.env["OTEL_RESOURCE_ATTRIBUTES"] = given
    resources = [resource for resource, _ in series_of_two_workers(project, "Resource.create()")]
    first, second = (it["service.instance.id"] for it in resources)
    assert first != second
    assert first.startswith(prefix)
    assert [it["team"] for it in resources] == ["a,b", "a,b"]


@pytest.mark.slow
def test_series_differ_even_where_the_application_gives_its_workers_one_resource(project):
    first, second = series_of_two_workers(project, "Resource({'service.name': 'shop'})")
    assert first[0] == second[0]
    assert first[1].pop("process.pid") != second[1].pop("process.pid")
    assert first[1] == second[1]


async def test_messaging_metrics_and_spans_name_the_broker(redis_server, measured, spans):
    bus = bus_with(counter(), transport=redis_server.url, store="memory://")
    async with bus.consuming():
        await bus.send(Open("a"))
        await eventually(lambda: spans.named("process"))

    points = {name: found[0] for name, found in measured().items() if name.startswith("messaging.")}
    assert len(points) == 4
    for it in (*points.values(), *spans.named("send"), *spans.named("process")):
        found = [it.attributes[name] for name in ("messaging.system", "server.address", "server.port")]
        assert found == ["redis", "127.0.0.1", redis_server.port]
        assert it.attributes["messaging.destination.name"] == "counting"
