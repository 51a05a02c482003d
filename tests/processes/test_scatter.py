import re
from dataclasses import dataclass, replace
from datetime import timedelta

import pytest

from servicebus import (
    Bus,
    ConcurrencyError,
    ConfigurationError,
    Gathered,
    LimitExceededError,
    Process,
    ProcessContext,
    ProcessHandler,
    RetryPolicy,
    StoreUnavailableError,
    UsageError,
    message,
)
from servicebus.messages import limits
from servicebus.messages.envelope import Envelope
from servicebus.operations.doctor import examine_store
from servicebus.processes import scatter
from servicebus.stores import SqliteSagaStore
from servicebus.testing import Harness
from tests.core.counting import FailingStore, FourMethodStore, books_of, bus_with
from tests.processes.albums import HOUR, Album, Delete, Resize, Resized, Upload, albums, images

DAY = timedelta(days=1)
# Three fit in the record, and twelve need pages.
sizes = pytest.mark.parametrize("photos", [3, 12])


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(scatter, "_PAGE_ITEMS", 4)
    monkeypatch.setattr(scatter, "_PAGES_IN_A_BATCH", 2)


def harness_for(process, *others, **options):
    return Harness(bus_with(process), *others, raise_errors=False, **options)


async def album_of(harness, process):
    return await harness.find(process, "a", include_completed=True)


async def answer(harness, *photos):
    for photo in photos:
        await harness.reply(Resized(photo), to=Resize(photo))


async def pages_in(harness):
    return await harness.store.list_sagas(data_type="servicebus:page:counting.Album", limit=1000)


@sizes
async def test_replies_are_gathered_once_in_the_order_asked(photos):
    async with harness_for(process := albums()) as harness:
        await harness.deliver(Upload("a", photos))
        assert harness.sent_of(Resize, to="images") == [Resize(n) for n in range(photos)]

        await answer(harness, *reversed(range(1, photos)))
        assert await album_of(harness, process) == Album(correlation_id="a")
        await answer(harness, 0)
        assert await album_of(harness, process) == Album(1, [*range(photos)], correlation_id="a")

        await harness.advance(2 * HOUR)
        assert (await album_of(harness, process)).gathers == 1
        assert harness.poisoned == []


@sizes
async def test_the_deadline_gathers_replies_failures_and_the_unanswered(photos):
    async with harness_for(process := albums(), images(fails={1}, silent={0})) as harness:
        await harness.deliver(Upload("a", photos))
        await harness.advance(HOUR - timedelta(seconds=1))
        assert (await album_of(harness, process)).gathers == 0

        await harness.advance(timedelta(seconds=1))

        assert await album_of(harness, process) == Album(1, [*range(2, photos)], [1], [0], correlation_id="a")
        assert [(entry.type_name, entry.told) for entry in harness.poisoned] == [("Resize", True)]


async def test_a_failure_is_an_answer_and_on_failure_does_not_hear_it_too():
    async with harness_for(process := albums(on_failure={}), images(fails={0, 2})) as harness:
        await harness.deliver(Upload("a", 3))

        assert await album_of(harness, process) == Album(1, [1], [0, 2], correlation_id="a")


async def test_a_scatter_of_nothing_is_gathered_at_once():
    async with harness_for(process := albums()) as harness:
        await harness.deliver(Upload("a", 0))

        assert (await album_of(harness, process)).gathers == 1


@pytest.mark.parametrize("after_the_gather", [False, True])
async def test_a_repeated_reply_is_neither_counted_nor_undone(after_the_gather):
    async with harness_for(process := albums(on_reply={})) as harness:
        await harness.deliver(Upload("a", 2))
        address = {"ResponseMessageId": harness._of(Resize)[0].headers["RequestMessageId"]}
        await harness.deliver(Resized(0, "x"), to="counting", message_id="r", headers=address)
        if after_the_gather:
            await answer(harness, 1)

        await harness.deliver(Resized(0, "x"), to="counting", message_id="new id", headers=address)
        respelled = Envelope(b'{"file": "x", "photo": 0}', {"TypeName": "Resized", **address})
        await harness._workers[0].session.connection.send("counting", respelled)
        await harness.deliver(Resized(0, "a second run's"), to="counting", message_id="r", headers=address)

        assert (await album_of(harness, process)).gathers == after_the_gather
        await answer(harness, 1)
        assert await album_of(harness, process) == Album(1, [0, 1], correlation_id="a")
        assert harness.poisoned == []


async def test_a_repeat_is_known_after_its_marks_have_left_the_record():
    async with harness_for(process := albums(on_reply={})) as harness:
        await harness.deliver(Upload("a", 100))
        await answer(harness, *range(100))
        assert (await books_of(harness.store, "a", "counting.Album"))["spilled"]

        await answer(harness, 0)

        assert await album_of(harness, process) == Album(1, [*range(100)], correlation_id="a")


async def test_another_reply_to_an_answered_request_is_late():
    async with harness_for(process := albums(on_reply={})) as harness:
        await harness.deliver(Upload("a", 2))
        await harness.reply(Resized(0, "one"), to=Resize(0))
        await harness.reply(Resized(0, "another"), to=Resize(0))

        assert await album_of(harness, process) == Album(late=[0], correlation_id="a")


@pytest.mark.parametrize(
    ("on_reply", "complete", "remedy"),
    [
        ({}, False, None),
        ({"after_complete": True}, True, None),
        (None, False, "add an on_reply handler and retry"),
        ({}, True, "add an on_reply handler with after_complete=True"),
    ],
)
async def test_a_late_reply_is_handled_or_parked_and_never_dropped(on_reply, complete, remedy):
    async with harness_for(process := albums(on_reply=on_reply, complete=complete)) as harness:
        await harness.deliver(Upload("a", 1))
        await harness.advance(HOUR)

        await answer(harness, 0)

        album = await album_of(harness, process)
        assert (album.gathers, album.unanswered, album.late) == (1, [0], [] if remedy else [0])
        assert [remedy in entry.reason for entry in harness.poisoned] == ([True] if remedy else [])


@pytest.mark.parametrize("on_failure", [True, False])
async def test_a_late_failure_goes_to_on_failure(on_failure):
    service = Bus("images", retry=RetryPolicy(attempts=2, first_delay=2 * HOUR, max_delay=2 * HOUR))

    @service.handler
    async def resize(message: Resize, context):
        raise OSError("The disk is full.")

    async with harness_for(process := albums(on_failure={} if on_failure else None), service) as harness:
        await harness.deliver(Upload("a", 1))
        await harness.advance(3 * HOUR)

        album = await album_of(harness, process)
        assert (album.unanswered, album.failed, album.late_failures) == ([0], [], [0] * on_failure)
        assert [entry.type_name for entry in harness.poisoned] == ["Resize"]


@sizes
@pytest.mark.parametrize("ending", ["a handler", "a cancel"])
async def test_a_saga_that_ends_first_gets_each_reply_as_a_late_one(photos, ending):
    process = albums(on_reply={"after_complete": True})
    async with Harness(bus := bus_with(process)) as harness:
        await harness.deliver(Upload("a", photos))
        await answer(harness, *range(1, photos))

        await (harness.deliver(Delete("a")) if ending == "a handler" else bus.cancel(process, "a", "No."))
        await answer(harness, 0)
        await harness.advance(2 * HOUR)

        album = await album_of(harness, process)
        assert (album.gathers, sorted(album.late)) == (0, [*range(photos)])
        assert harness.sent == [Resize(n) for n in range(photos)]


@sizes
async def test_a_saga_that_ends_first_hears_of_the_failures_that_it_had_collected(photos):
    process = albums(on_failure={"after_complete": True})
    async with harness_for(process, images(fails=range(1, photos), silent={0})) as harness:
        await harness.deliver(Upload("a", photos))

        await harness.deliver(Delete("a"))

        assert sorted((await album_of(harness, process)).late_failures) == [*range(1, photos)]
        assert {entry.type_name for entry in harness.poisoned} == {"Resize"}


@sizes
async def test_the_replies_of_a_gather_that_middleware_filters_are_late(photos):
    bus = bus_with(process := albums(on_reply={}))

    @bus.incoming
    async def no_gathers(message, context, proceed):
        if not isinstance(message, Gathered):
            await proceed()

    async with Harness(bus, images()) as harness:
        await harness.deliver(Upload("a", photos))

        assert sorted((await album_of(harness, process)).late) == [*range(photos)]
        assert (await books_of(harness.store, "a", "counting.Album"))["notes"]["scatters"] == {}


@pytest.mark.parametrize(("last", "field"), [(Resized(1), "resized"), (Delete("a"), "late")])
async def test_what_middleware_changes_in_a_reply_is_changed_once(last, field):
    bus = bus_with(process := albums(on_reply={"after_complete": True}))

    @bus.incoming
    async def decrypt(message, context, proceed):
        if isinstance(message, Resized):
            message.photo += 100
        await proceed()

    async with Harness(bus) as harness:
        await harness.deliver(Upload("a", 2))
        await answer(harness, 0)
        await (answer(harness, 1) if field == "resized" else harness.deliver(last))

        assert getattr(await album_of(harness, process), field)[0] == 100


@pytest.mark.parametrize("ending", ["a reply", "a cancel"])
async def test_a_save_that_runs_no_handler_leaves_the_state_at_its_version(ending):
    async with harness_for(albums()) as before:
        await before.deliver(Upload("a", 2))
    process = albums(version=2, upgrade=lambda fields, _: fields | {"gathers": fields["gathers"] + 10})
    async with Harness(bus := bus_with(process), store=before.store) as harness:
        address = {"ResponseMessageId": before._of(Resize)[0].headers["RequestMessageId"]}
        if ending == "a reply":
            await harness.deliver(Resized(0), to="counting", headers=address)
        else:
            await bus.cancel(process, "a", "No.")

        assert (await books_of(harness.store, "a", "counting.Album"))["stateVersion"] == 1
        assert (await album_of(harness, process)).gathers == 10
        assert (await bus.history(process, "a"))[-1].changes == []


async def test_doctor_does_not_take_pages_for_damaged_sagas(tmp_path):
    store = SqliteSagaStore(tmp_path / "sagas.db")
    async with harness_for(albums(), store=store) as harness:
        await harness.deliver(Upload("a", 12))

    findings = await examine_store(store, {})

    assert [it.text for it in findings if it.check == "format"] == ["The sagas sampled (1) can be read."]


async def test_a_deploy_that_removes_on_failure_still_gathers_failures():
    async with harness_for(albums(on_failure={})) as before:
        await before.deliver(Upload("a", 1))
    async with harness_for(process := albums(), images(fails={0}), store=before.store) as harness:
        await harness._workers[0].session.connection.send("images", *before._of(Resize))
        await harness.settle()

        assert (await album_of(harness, process)).failed == [0]


async def test_a_request_that_no_longer_fits_its_class_parks_the_gather_until_it_does(monkeypatch):
    @message("Resize")
    @dataclass
    class Stricter:
        photo: int
        width: int

    async with harness_for(process := albums(), images(silent={0})) as harness:
        await harness.deliver(Upload("a", 2))
        with monkeypatch.context() as patch:
            patch.setattr("tests.processes.albums.Resize", Stricter)
            await harness.advance(HOUR)
        [entry] = harness.poisoned
        assert re.search("scatter 'resize' holds a request.*width.*retry this", entry.reason)

        await harness._workers[0].session.connection.send("counting", entry.revived())
        await harness.settle()

        assert await album_of(harness, process) == Album(1, [1], [], [0], correlation_id="a")


@sizes
async def test_with_no_handler_the_replies_of_an_ended_saga_are_parked(photos):
    async with harness_for(albums()) as harness:
        await harness.deliver(Upload("a", photos))
        await answer(harness, *range(1, photos))

        await harness.deliver(Delete("a"))

        bodies = sorted(entry.envelope.body for entry in harness.poisoned)
        assert bodies == sorted(b'{"Photo":%d,"File":""}' % n for n in range(1, photos))


async def test_a_saga_that_ends_sends_no_further_batch():
    process = albums()

    async def end_after_the_first_batch(incoming, saga):
        result = await send_batch(incoming, saga)
        await bus.cancel(process, "a", "Enough.")
        return result

    steps = process._definition.steps
    [place] = [place for place, step in enumerate(steps) if step.around is scatter.send_batch]
    send_batch, steps[place] = steps[place].around, replace(steps[place], around=end_after_the_first_batch)
    async with Harness(bus := bus_with(process)) as harness:
        await harness.deliver(Upload("a", 100))

        assert harness.sent == [Resize(n) for n in range(8)]


async def test_a_reply_never_reaches_the_next_saga_of_its_key():
    async with harness_for(process := albums(on_reply={"after_complete": True})) as harness:
        await harness.deliver(Upload("a", 1))
        await harness.deliver(Delete("a"))
        await harness.deliver(Upload("a", 1))

        await harness.reply(Resized(7), to=Resize)
        assert await album_of(harness, process) == Album(correlation_id="a")
        assert ["its key was reused" in entry.reason for entry in harness.poisoned] == [True]

        await harness.reply(Resized(8), to=Resize)
        assert (await album_of(harness, process)).resized == [8]


async def test_scatters_of_one_name_are_kept_apart():
    async with harness_for(process := albums()) as harness:
        await harness.deliver(Upload("a", 1))
        await harness.deliver(Upload("a", 2))

        await answer(harness, 1, 0)
        assert await album_of(harness, process) == Album(1, [0], correlation_id="a")
        await answer(harness, 0)
        assert await album_of(harness, process) == Album(2, [0, 0, 1], correlation_id="a")


@pytest.mark.parametrize("request_", ["", "nonsense", "{id}.2", "{id}.-1", "{id}." + "9" * 5000, "0.0"])
async def test_a_reply_to_no_known_request_is_parked(request_):
    async with harness_for(process := albums()) as harness:
        await harness.deliver(Upload("a", 2))
        saga, _, rest = harness._of(Resize)[0].headers["RequestMessageId"].partition("/")
        address = f"{saga}/{request_.format(id=rest[:12])}:a"

        await harness.deliver(Resized(0), to="counting", headers={"ResponseMessageId": address})
        await harness.advance(2 * HOUR)

        assert (await album_of(harness, process)).unanswered == [0, 1]
        assert [entry.type_name for entry in harness.poisoned] == ["Resized"]


@pytest.mark.parametrize(
    ("error", "after_writing"),
    [(ConcurrencyError("Lost."), False), (StoreUnavailableError("Down."), True)],
    ids=["a lost race", "a save with no answer"],
)
async def test_any_one_save_may_fail(error, after_writing):
    for nth in range(1, 1000):

        class Store(FailingStore):
            async def _save(self, save, arguments, nth=nth):
                if self.saves + 1 == nth:
                    self.fail(error, 1, after_writing=after_writing)
                return await super()._save(save, arguments)

        async with harness_for(process := albums(), images(fails={3}), store=(store := Store())) as harness:
            await harness.deliver(Upload("a", 10))
            await harness.advance(timedelta(minutes=1))

            expected = Album(1, [0, 1, 2, 4, 5, 6, 7, 8, 9], [3], correlation_id="a")
            assert await album_of(harness, process) == expected, nth
            assert (len(harness.sent_of(Resize)), len(harness.poisoned)) == (10, 1), nth
        if store.saves < nth:
            break
    assert 8 < nth < 999


async def test_a_failed_gather_keeps_its_replies_for_the_next_attempt():
    process, runs = Process("Album", Album, correlate_by="key"), []

    class OnUpload(ProcessHandler[Album, Upload]):
        async def handle(self, message, data, context):
            context.scatter([Resize(n) for n in range(message.photos)], within=HOUR, name="resize")

    class OnResized(ProcessHandler[Album, Gathered[Resized]]):
        async def handle(self, message, data, context):
            runs.append(list(message.replies))
            message.replies.clear()
            if len(runs) == 1:
                raise OSError("Once.")

    process.starts_with(OnUpload())
    process.on_gather("resize")(OnResized())
    async with Harness(bus_with(process, routes={Resize: "images"}), images(), raise_errors=False) as harness:
        await harness.deliver(Upload("a", 9))
        await harness.advance(2 * HOUR)

        assert runs == [[Resized(n) for n in range(9)]] * 2


@dataclass
class Crop:
    photo: int


@dataclass
class Cropped(Resized): ...


@dataclass
class Refused:
    photo: int


@dataclass
class Queued:
    photo: int


async def test_requests_and_replies_may_be_of_several_types():
    process, heard = Process("Album", Album, correlate_by="key"), []

    @process.on_gather("mixed")
    async def gathered(gathered: Gathered[Resized | Cropped | Refused], data, context):
        heard.append(gathered)

    @process.starts_with
    async def upload(message: Upload, data, context):
        context.scatter([Resize(0), Crop(1), Crop(2), Crop(3)], within=HOUR, name="mixed")

    @process.on_reply
    async def queued(message: Queued, data, context):
        heard.append(message)

    async with Harness(bus_with(process, routes={Resize: "images", Crop: "crops"})) as harness:
        await harness.deliver(Upload("a", 0))
        await harness.reply(Queued(1), to=Crop(1))
        await harness.reply(Refused(2), to=Crop(2))
        await harness.reply(Cropped(1), to=Crop(1))
        await answer(harness, 0)
        await harness.advance(HOUR)

        assert len(harness.sent_of(Crop, to="crops")) == 3
        assert heard == [Queued(1), Gathered([Resized(0), Cropped(1), Refused(2)], [], [Crop(3)])]


async def test_middleware_sees_requests_replies_and_the_gather_with_their_headers():
    bus, service, seen = bus_with(process := albums()), images(), []

    def add_tenant(message, context, proceed):
        context.headers["Tenant"] = "acme"
        proceed()

    bus.outgoing(add_tenant)
    service.outgoing(add_tenant)

    @bus.incoming
    async def only_acme(message, context, proceed):
        seen.append(type(message))
        if context.headers.get("Tenant") == "acme" and message != Resized(2):
            await proceed()

    async with Harness(bus, service) as harness:
        await harness.deliver(Upload("a", 12), headers={"Tenant": "acme"})
        await harness.advance(HOUR)

        assert seen == [Upload, *[Resized] * 12, Gathered]
        assert {envelope.headers["Tenant"] for envelope in harness._of(Resize)} == {"acme"}
        assert (await album_of(harness, process)).unanswered == [2]


@sizes
async def test_history_shows_a_scatter_and_replays_it(photos):
    process = albums(on_reply={})
    async with Harness(
        bus := bus_with(process), images(fails={1}, silent={0}), raise_errors=False
    ) as harness:
        await harness.deliver(Upload("a", photos))
        await harness.advance(HOUR)
        await answer(harness, 0)

        history = await bus.history(process, "a")

        assert [effect.type for effect in history[0].effects].count("Resize") == photos
        inputs = [(entry.handler, entry.message_type) for entry in history]
        assert inputs.count(("Album.bus:scatter", "Resized")) == photos - 2
        assert ("Album.bus:scatter", "ServiceBus.Failed") in inputs
        assert inputs[-2:] == [("Album.resized", "ServiceBus.Gathered[resize]"), ("Album.late", "Resized")]
        assert await bus.replay(process, history, allow_io=True) is None
    changed = albums(on_reply={}, complete=True)
    async with Harness(bus := bus_with(changed)):
        difference = await bus.replay(changed, history, allow_io=True)
        assert (difference.entry.handler, difference.what) == ("Album.resized", "status")


async def test_pages_stay_while_they_are_needed_and_then_go():
    process = Process("Album", Album, correlate_by="key")

    @process.starts_with
    async def upload(message: Upload, data, context):
        context.scatter(map(Resize, range(12)), to="images", within=30 * DAY, name="resize")

    @process.on_gather("resize")
    async def resized(gathered: Gathered[Resized], data, context):
        data.resized = [reply.photo for reply in gathered.replies]

    async with Harness(bus_with(process), images(silent={0})) as harness:
        await harness.deliver(Upload("a", 12))
        for _ in range(30):
            assert len(await pages_in(harness)) == 5
            await harness.advance(DAY)
        assert (await album_of(harness, process)).resized == [*range(1, 12)]

        for _ in range(7):
            await harness.advance(DAY)
        assert await pages_in(harness) == []


async def test_a_lost_page_parks_the_gather_and_says_which():
    async with harness_for(process := albums(), images(silent={0})) as harness:
        await harness.deliver(Upload("a", 12))
        page = (await pages_in(harness))[0].key
        await harness.store.delete(*page)

        await harness.advance(2 * HOUR)

        assert (await album_of(harness, process)).gathers == 0
        assert [page.correlation_id in entry.reason for entry in harness.poisoned] == [True]


async def test_a_store_with_four_methods_can_scatter_if_it_keeps_its_sagas():
    async with harness_for(
        process := albums(keep_completed=None), images(), store=FourMethodStore()
    ) as harness:
        await harness.deliver(Upload("a", 12))
        assert (await album_of(harness, process)).resized == [*range(12)]

    with pytest.raises(ConfigurationError, match=r"Album\.resized gathers replies.*keep_completed=None"):
        await harness_for(albums(), store=FourMethodStore()).__aenter__()


def ask(context: ProcessContext, requests=None, **options):
    context.scatter(requests or [Resize(0)], **{"to": "images", "within": HOUR, "name": "resize"} | options)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda it: ask(it, name="crop"), ConfigurationError, "no handler for the scatter 'crop'"),
        (lambda it: ask(it, within=60), UsageError, "Pass a timedelta above zero"),
        (lambda it: ask(it, within=timedelta(0)), UsageError, "Pass a timedelta above zero"),
        (lambda it: ask(it, Resize(0)), UsageError, "needs a list of requests"),
        (lambda it: ask(it, to=["a", "b"]), UsageError, "at most one queue"),
        (lambda it: ask(it, to=None), ConfigurationError, "does not know where to send Resize"),
        (lambda it: ask(it, [Resize]), UsageError, "is a class"),
        (lambda it: ask(it, iter(lambda: Resize(0), None)), LimitExceededError, "the limit is 20"),
        (lambda it: [ask(it) for _ in range(33)], LimitExceededError, "33 open scatters"),
        (lambda it: (ask(it), it.mark_complete()), UsageError, "would never be gathered"),
        (lambda it: (it.mark_complete(), ask(it)), UsageError, "would never be gathered"),
    ],
)
async def test_a_wrong_scatter_saves_and_sends_nothing(call, error, text, monkeypatch):
    monkeypatch.setattr(limits, "SCATTER_REQUESTS", 20)
    process = albums()

    @process.starts_with(correlate_by="photo")
    async def go(message: Crop, data, context):
        call(context)

    async with Harness(bus_with(process)) as harness:
        with pytest.raises(error, match=text):
            await harness.deliver(Crop(0))

        assert (harness.sent, await harness.store.list_sagas()) == ([], [])
