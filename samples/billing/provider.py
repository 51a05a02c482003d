"""A fake payment provider, with its ledger in memory: `uvicorn samples.billing.provider:app --port 8099`."""

import json
import os
from typing import Annotated
from uuid import uuid4

import httpx
from fastapi import Body, FastAPI, Header, HTTPException

from .gateway import Payment, signature_of

app = FastAPI()
ledger: dict[str, Payment] = {}


@app.post("/payments")
async def charge(
    customer: Annotated[str, Body()], cents: Annotated[int, Body()], idempotency_key: Annotated[str, Header()]
) -> Payment:
    if customer == "nobody":
        raise HTTPException(400, "There is no such customer.")
    payment = Payment(id=f"pay_{uuid4().hex}", customer=customer, cents=cents, status="pending")
    return ledger.setdefault(idempotency_key, payment)


@app.get("/payments")
async def find(idempotency_key: str) -> Payment:
    if idempotency_key not in ledger:
        raise HTTPException(404, "There is no such payment.")
    return ledger[idempotency_key]


@app.post("/settle")
async def settle(webhooks: bool = True) -> list[Payment]:
    """Play the banks: each pending payment succeeds, unless its customer's id begins with "broke"."""
    payments = [it for it in ledger.values() if it.status == "pending"]
    for payment in payments:
        payment.status = "declined" if payment.customer.startswith("broke") else "succeeded"
    if webhooks:
        url = os.environ.get("WEBHOOK_URL", "http://127.0.0.1:8000/webhooks")
        async with httpx.AsyncClient(trust_env=False) as http:
            for payment in payments:
                body = json.dumps({"payment_id": payment.id, "status": payment.status}).encode()
                headers = {"Content-Type": "application/json", "Signature": signature_of(body)}
                await http.post(url, content=body, headers=headers)
    return payments
