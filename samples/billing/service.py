"""The bus, and its calls to the provider. Workers run this module, and the web process imports it."""

from datetime import timedelta

from servicebus import Bus, ConsumeContext, Limit, RetryPolicy

from .gateway import open_gateway
from .invoices import invoice
from .messages import Charge, ChargeSeen, LookUpCharge, Reconcile
from .subscriptions import subscription

bus = Bus("billing")
bus.include(subscription, invoice)
bus.schedule("reconciliation", Reconcile(), cron="30 2 * * *", timezone="UTC")

gateway = bus.resource(open_gateway)
provider = Limit("provider", rate=20, trip_after=5)
# On a quiet day too few calls fail to trip the limit, so each must outlast an outage: for about 8 hours.
patient = RetryPolicy(attempts=20, max_delay=timedelta(hours=1))


@bus.handler(limit=provider, retry=patient)
async def charge(message: Charge, context: ConsumeContext) -> None:
    payment = await gateway.get().charge(message.customer, message.cents, message.idempotency_key)
    context.send(ChargeSeen(message.invoice_id, message.idempotency_key, payment.id, payment.status))


@bus.handler(limit=provider, retry=patient)
async def look_up(message: LookUpCharge, context: ConsumeContext) -> None:
    if payment := await gateway.get().find(message.idempotency_key):
        context.send(ChargeSeen(message.invoice_id, message.idempotency_key, payment.id, payment.status))


@bus.handler
async def reconcile(message: Reconcile, context: ConsumeContext) -> None:
    """Ask about each charge with no outcome: its webhook may have been lost, or it may have been parked."""
    page = await bus.search(invoice, where={"status": "charging"}, after=message.after, limit=100)
    for it in page.instances:
        context.send(LookUpCharge(it.correlation_id, it.idempotency_key))
    if page.next is not None:
        context.send(Reconcile(after=page.next))
