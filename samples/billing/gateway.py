"""The client of the payment provider, which makes one payment for each idempotency key."""

import hmac
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta

import httpx
from pydantic import BaseModel

from servicebus import Postpone, TerminalError

from .messages import PaymentStatus


class Payment(BaseModel):
    id: str
    customer: str
    cents: int
    status: PaymentStatus


@dataclass
class Gateway:
    http: httpx.AsyncClient

    async def charge(self, customer: str, cents: int, idempotency_key: str) -> Payment:
        order, headers = {"customer": customer, "cents": cents}, {"Idempotency-Key": idempotency_key}
        return _payment_in(await self.http.post("/payments", json=order, headers=headers))

    async def find(self, idempotency_key: str) -> Payment | None:
        response = await self.http.get("/payments", params={"idempotency_key": idempotency_key})
        return None if response.status_code == 404 else _payment_in(response)


def _payment_in(response: httpx.Response) -> Payment:
    if response.status_code == 429:
        raise Postpone(timedelta(seconds=5))
    if response.status_code in (400, 422):
        raise TerminalError(f"The provider refuses the request: {response.text}")
    return Payment.model_validate_json(response.raise_for_status().content)


@asynccontextmanager
async def open_gateway() -> AsyncIterator[Gateway]:
    url = os.environ.get("PROVIDER_URL", "http://127.0.0.1:8099")
    async with httpx.AsyncClient(base_url=url, timeout=30, trust_env=False) as http:
        yield Gateway(http)


def signature_of(webhook: bytes) -> str:
    return hmac.new(os.environ["WEBHOOK_SECRET"].encode(), webhook, "sha256").hexdigest()
