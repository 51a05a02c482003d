"""The API's description, made from the types that its routes really take and give."""

import re
from collections.abc import AsyncGenerator
from importlib.metadata import version
from typing import Any, get_args, get_origin

import msgspec

import servicebus.dashboard.routes  # noqa: F401
from servicebus.dashboard.problems import Failure
from servicebus.dashboard.routing import OPERATIONS, Operation

_SCHEMAS = "#/components/schemas/"


def description(server: str) -> dict[str, Any]:
    schemas: dict[str, Any] = {}
    paths: dict[str, dict[str, Any]] = {}
    for it in OPERATIONS:
        paths.setdefault(it.path, {})[it.verb.lower()] = _operation(it, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "servicebus", "version": version("servicebus")},
        "servers": [{"url": server}],
        "security": [{}, {"token": []}],
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(it: Operation, schemas: dict[str, Any]) -> dict[str, Any]:
    def content(of: Any, *, answer: bool) -> dict[str, Any]:
        streams = get_origin(of) is AsyncGenerator
        [schema], named = msgspec.json.schema_components(
            [get_args(of)[0] if streams else of], ref_template=_SCHEMAS + "{name}"
        )
        for name, component in named.items():
            if answer and "properties" in component:  # An answer leaves no field out.
                component["required"] = list(component["properties"])
            assert schemas.setdefault(name, component) == component, f"Two types are called {name}."
        return {"text/event-stream" if streams else "application/json": {"schema": schema}}

    parameters = [
        {"name": name, "in": "path", "required": True, "schema": msgspec.json.schema(it.types[name])}
        for name in re.findall(r"\{(\w+)\}", it.path)
    ]
    if query := it.types.get("query"):
        for name, schema in msgspec.json.schema(query)["$defs"][query.__name__]["properties"].items():
            # A query cannot say null. It leaves the name out.
            parameters.append({"name": name, "in": "query", "schema": schema.get("anyOf", [schema])[0]})
    operation = {
        "operationId": it.function.__name__,
        "summary": it.summary,
        "parameters": parameters,
        "responses": {
            str(it.status): {"description": "Done.", "content": content(it.types["return"], answer=True)},
            "default": {"description": "Refused, or failed.", "content": content(Failure, answer=True)},
        },
    }
    if body := it.types.get("body"):
        operation["requestBody"] = {"required": True, "content": content(body, answer=False)}
    return operation
