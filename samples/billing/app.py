"""The web process: `uvicorn samples.billing.app:app`. Put all but the webhook behind your own login."""

import hmac
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Annotated
from zoneinfo import available_timezones

from fastapi import Depends, FastAPI, Header, HTTPException, Path, Query, Request, Response
from pydantic import BaseModel, Field, field_validator

from servicebus import SagaNotFoundError

from .gateway import signature_of
from .invoices import Invoice, invoice
from .messages import PaymentSettled, SignUp
from .service import bus
from .subscriptions import Subscription, subscription

ID = r"^[A-Za-z0-9_-]{1,64}$"
ZONES = available_timezones() - {"localtime"}

SubscriptionId = Annotated[str, Path(pattern=ID)]


class Terms(BaseModel):
    customer: str = Field(pattern=ID)
    monthly_cents: int = Field(ge=100, le=1_000_000)
    zone: str

    @field_validator("zone")
    @classmethod
    def known(cls, zone: str) -> str:
        if zone not in ZONES:
            raise ValueError('name an IANA time zone, such as "Europe/Berlin"')
        return zone


class PastDue(BaseModel):
    invoices: list[Invoice]
    next: str | None


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    if not os.environ.get("WEBHOOK_SECRET"):
        raise RuntimeError("Set WEBHOOK_SECRET to the key with which the provider signs its webhooks.")
    async with bus:
        yield


app = FastAPI(lifespan=lifespan)


@app.put("/subscriptions/{id}")
async def sign_up(id: SubscriptionId, terms: Terms, response: Response) -> Subscription | None:
    """The caller chooses the id, so it can safely ask again."""
    await bus.send(SignUp(id, terms.customer, terms.monthly_cents, terms.zone))
    try:
        saved = await bus.wait(subscription, id, until=lambda _: True, timeout=timedelta(seconds=3))
    except TimeoutError:
        response.status_code = 202  # It is queued, and starts when a worker is back.
        return None
    if (saved.customer, saved.monthly_cents, saved.zone) != (terms.customer, terms.monthly_cents, terms.zone):
        raise HTTPException(409, "A subscription with this id has other terms.")
    return saved


@app.delete("/subscriptions/{id}", status_code=204)
async def cancel(id: SubscriptionId) -> None:
    try:
        await bus.cancel(subscription, id, "The customer cancelled")
    except SagaNotFoundError:
        raise HTTPException(404, "There is no subscription with this id.") from None


async def check_signature(request: Request, signature: Annotated[str, Header()] = "") -> None:
    if not hmac.compare_digest(signature.encode(), signature_of(await request.body()).encode()):
        raise HTTPException(401, "The signature is wrong.")


@app.post("/webhooks", status_code=204, dependencies=[Depends(check_signature)])
async def webhook(event: PaymentSettled) -> None:
    # A payment is settled once, so its id also tells a repeat.
    await bus.send(event, message_id=event.payment_id)


@app.get("/past-due")
async def past_due(after: Annotated[str | None, Query(pattern=r"^[\w:-]{1,80}$")] = None) -> PastDue:
    """An invoice that was written off has ended, and is still owed."""
    page = await bus.search(invoice, where={"past_due": True}, include_completed=True, after=after)
    return PastDue(invoices=page.instances, next=page.next)
