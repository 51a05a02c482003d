"""The checker. It compares what was asked for, what the store holds, and what was published."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tests.chaos.bank import OPENING_CENTS, Account, Deposit, Ended, Posted, Transfer, TransferRequested

LOST, TWICE, UNSAVED = "lost", "applied twice", "sent unsaved"
POISONED, UNBALANCED, RENAMED = "poisoned", "unbalanced", "repeated under another id"
STALLED = "stalled"
KINDS = (LOST, TWICE, UNSAVED, POISONED, UNBALANCED, RENAMED, STALLED)


@dataclass
class Books:
    requests: list[TransferRequested] = field(default_factory=list)
    deposits: list[Deposit] = field(default_factory=list)
    accounts: dict[str, Account] = field(default_factory=dict)
    transfers: dict[str, Transfer] = field(default_factory=dict)
    events: list[tuple[str, Posted | Ended]] = field(default_factory=list)
    """Every arrival, with its message id."""
    poisoned: list[str] = field(default_factory=list)
    stalled: list[str] = field(default_factory=list)
    """The work that was still left when the run gave up waiting for it."""

    @property
    def applied(self):
        """How many messages changed a saga, by the sagas' own counts."""
        postings = sum(account.postings for account in self.accounts.values())
        return postings + sum(len(transfer.steps) for transfer in self.transfers.values())


def check(books):
    """What is wrong, as lines of text for each kind of fault. Empty if nothing is."""
    postings, endings = defaultdict(dict), defaultdict(dict)
    ids = defaultdict(set)
    for message_id, event in books.events:
        ids[event.stamp].add(message_id)
        if isinstance(event, Posted):
            postings[event.account][event.stamp] = event
        else:
            endings[event.transfer][event.stamp] = event
    findings = defaultdict(list)
    for kind, text in (
        *_check_transfers(books, endings),
        *_check_accounts(books, postings),
        *_check_money(books),
        *((RENAMED, f"event {stamp} came as {sorted(seen)}") for stamp, seen in ids.items() if len(seen) > 1),
        *((POISONED, reason) for reason in books.poisoned),
        *((STALLED, work) for work in books.stalled),
    ):
        findings[kind].append(text)
    return dict(findings)


def _check_transfers(books, endings):
    for request in books.requests:
        name = request.transfer
        saved = books.transfers.get(name, Transfer())
        if not saved.stamp:
            yield LOST, f"transfer {name} never ended; its steps are {saved.steps}"
        elif saved.stamp not in endings[name]:
            yield LOST, f"transfer {name} ended, and its event never came"
        if len(set(saved.steps)) < len(saved.steps):
            yield TWICE, f"transfer {name} took the steps {saved.steps}"
    for name, events in endings.items():
        saved = books.transfers.get(name, Transfer())
        for event in events.values():
            if event != Ended(name, saved.outcome, saved.stamp):
                yield UNSAVED, f"{event} is not the ending that was saved"


def _check_accounts(books, postings):
    due = _postings_due(books)
    for name in sorted({*due, *postings, *books.accounts}):
        saved = books.accounts.get(name, Account())
        # Each posting names the one before, so the saved stamp leads back through all that were saved.
        unvisited, history, stamp = dict(postings[name]), [], saved.stamp
        while stamp in unvisited:
            history.append(unvisited.pop(stamp))
            stamp = history[-1].previous
        if stamp:
            yield LOST, f"account {name} saved posting {stamp}, and its event never came"
            continue
        for event in unvisited.values():
            yield UNSAVED, f"{event} is not in the account's saved history"
        made = Counter((event.reference, event.cents) for event in history)
        for reference, cents in (due[name] - made).elements():
            yield LOST, f"account {name} lacks {cents} cents for {reference}"
        for reference, cents in (made - due[name]).elements():
            if (reference, cents) in due[name] or books.transfers.get(reference, Transfer()).stamp:
                yield TWICE, f"account {name} has an extra {cents} cents for {reference}"
        total = OPENING_CENTS + sum(event.cents for event in history)
        if (saved.cents, saved.postings) != (total, len(history)) or saved.cents < 0:
            yield UNBALANCED, f"{saved} has published {len(history)} postings that make {total} cents"


def _postings_due(books):
    due = defaultdict(Counter)
    for deposit in books.deposits:
        due[deposit.account][deposit.reference, deposit.cents] += 1
    for request in books.requests:
        name, cents = request.transfer, request.cents
        outcome = books.transfers.get(name, Transfer()).outcome
        if outcome == "declined":
            due[request.source][name, 0] += 1
        elif outcome:
            due[request.source][name, -cents] += 1
            due[request.target if outcome == "paid" else request.source][name, cents] += 1
    return due


def _check_money(books):
    held = sum(account.cents - OPENING_CENTS for account in books.accounts.values())
    paid_in = sum(deposit.cents for deposit in books.deposits)
    if held != paid_in:
        yield UNBALANCED, f"the accounts gained {held} cents, and {paid_in} were paid in"
