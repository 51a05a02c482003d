from servicebus.formats import record
from servicebus.messages.outgoing import Outgoing


def saga(key, *, status="running", effects_at=(), timeouts=(), **fields):
    effects = [
        Outgoing(id=f"e{at}", type="Charge", body="{}", source="orders", created_at=at, to="payments")
        for at in effects_at
    ]
    kept = record.Bookkeeping(
        format=record.FORMAT,
        id=key,
        generation=1,
        state_version=1,
        status=status,
        created_at=0,
        updated_at=0,
        effects=effects,
        timeouts=list(timeouts),
    )
    return record.join(key, fields, kept)
