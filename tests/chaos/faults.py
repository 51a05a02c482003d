"""The faults. Each blocks until it is over, and fails unless it saw that it took effect.

Their sleeps are how long a fault lasts.
"""

import asyncio
import os
import resource
import signal
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from random import Random

from tests.chaos import bank
from tests.chaos.customers import Customers
from tests.chaos.services import WORKERS, Services, faketime_library, stop_cleanly
from tests.hosting.project import alive
from tests.servers.rabbitmq_clients import plain_channel
from tests.waiting import wait_until

PATIENCE = 120
BACKLOG = WORKERS * bank.CONCURRENCY + 200
_BONUSES = 20


@dataclass
class Scene:
    services: Services
    customers: Customers
    random: Random
    loop: asyncio.AbstractEventLoop
    say: Callable[[str], None]

    @property
    def bank(self):
        return self.services.bank

    @property
    def reviews(self):
        return self.services.reviews

    def finish(self, coroutine):
        """Run it on the customers' event loop."""
        return asyncio.run_coroutine_threadsafe(asyncio.wait_for(coroutine, PATIENCE), self.loop).result()

    def new_account(self, prefix):
        return f"{prefix}-{self.random.getrandbits(32):08x}"

    def last(self, shortest, longest):
        time.sleep(self.random.uniform(shortest, longest))

    def see_progress(self):
        """Wait for an event that has not come before."""
        events = self.customers.books.events
        start = len(events)
        known = {event.stamp for _, event in events[:start]}
        wait_until(lambda: any(event.stamp not in known for _, event in events[start:]), within=PATIENCE)

    def see_standstill(self):
        """Wait for a second in which no event comes."""

        def still():
            before = len(self.customers.books.events)
            time.sleep(1)
            return len(self.customers.books.events) == before

        wait_until(still, within=PATIENCE)

    def see_recovery(self):
        for service in self.services.lasting:
            wait_until(lambda service=service: service.status("/ready") == 200, within=PATIENCE)
        self.see_progress()

    def see_a_worker_wait(self):
        wait_until(lambda: any(it["state"] == "waiting" for it in self.bank.workers()), within=PATIENCE)


def see_more(count, action):
    before = count()
    action()
    wait_until(lambda: count() > before, within=PATIENCE)


def times_logged(service, text):
    """It does not parse the log, which grows long, and in which a killed worker can leave half a line."""
    return service.log.read_bytes().count(text.encode())


def kill_workers(scene, spared=0):
    pids = scene.bank.pids()
    victims = scene.random.sample(pids, scene.random.randint(1, len(pids) - spared))
    for pid in victims:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not any(map(alive, victims)) and not set(victims) & set(scene.bank.pids()))


def freeze_worker(scene):
    """Often for long enough that its messages go to the others, so that it wakes with stale work."""
    pid = scene.random.choice(scene.bank.pids())
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: subprocess.check_output(["ps", "-o", "stat=", "-p", str(pid)]).startswith(b"T"))
        scene.last(3, 10)
    finally:
        os.kill(pid, signal.SIGCONT)


def fill_disk(scene):
    """The kernel refuses the workers' every write to a file, logs included. A mount would need privileges."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit(size):
        # In an overlap, some workers may have just been killed.
        for pid in filter(None, scene.bank.pids() + scene.reviews.pids()):
            with suppress(ProcessLookupError):
                resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, usual[1]))

    try:
        limit(0)
        scene.see_a_worker_wait()
        scene.last(1, 4)
    finally:
        limit(usual[0])


@contextmanager
def _hung_saga(scene):
    account = scene.new_account("hung")
    hold = scene.services.folder / f"{account}.hold"
    hold.touch()
    try:
        scene.finish(scene.customers.burst(account, bank.Cheque, BACKLOG))
        wait_until(hold.with_suffix(".hung").exists, within=PATIENCE)
        yield
    finally:
        hold.unlink()


def hang_saga(scene):
    """The canaries queue behind more messages than the workers can hold, and the hang waits for them."""
    with _hung_saga(scene):
        scene.finish(scene.customers.canaries.release("during a hung saga"))


def kill_beside_hung_saga(scene):
    with _hung_saga(scene):
        kill_workers(scene)
        scene.finish(scene.customers.canaries.release("during a hung saga, after SIGKILL of workers"))


def deploy(scene):
    """Messages that only the next version handles come before its workers start, and while both run."""
    services, old = scene.services, scene.bank
    services.version += 1
    events = scene.customers.books.events
    start = len(events)

    def send_bonuses():
        account = scene.new_account("bonus")
        scene.finish(scene.customers.burst(account, bank.bonus(services.version), _BONUSES))
        return account

    def posted(account):
        return any(getattr(event, "account", "") == account for _, event in events[start:])

    see_more(lambda: times_logged(old, "The message has to wait"), send_bonuses)
    services.bank = services.launch("bank:bus")
    services.bank.wait_ready()
    account = send_bonuses()
    wait_until(lambda: posted(account), within=PATIENCE)
    stop_cleanly(old)


def skew_clock(scene):
    """One more worker joins. Its clock jumps past the accounts' interest, and then as far back."""
    offset = scene.services.folder / "clock"

    def set_clock(text):
        offset.with_suffix(".new").write_text(text)
        offset.with_suffix(".new").replace(offset)

    def noticed(direction):
        return times_logged(skewed, f" s {direction} that of the store's server")

    set_clock("+0")
    skewed = scene.services.launch(
        "bank:bus",
        workers=1,
        LD_PRELOAD=str(faketime_library()),
        FAKETIME_TIMESTAMP_FILE=str(offset),
        FAKETIME_CACHE_DURATION="1",
        FAKETIME_DONT_FAKE_MONOTONIC="1",
    )
    skewed.wait_ready()
    for text, direction in (("+8d", "ahead of"), ("-8d", "behind")):
        set_clock(text)
        wait_until(lambda direction=direction: noticed(direction), within=PATIENCE)
        scene.last(1, 2)
    stop_cleanly(skewed)


def overlap(parts, scene):
    """A fault of each part, and a kill, all begun within a second."""
    chosen = dict(scene.random.choice(list(part.faults.items())) for part in parts if part.faults)
    # A worker that starts in an outage is never seen to wait, so one is left to show the other faults.
    chosen["SIGKILL of workers"] = lambda scene: kill_workers(scene, spared=1)
    scene.say(f"at once: {', '.join(chosen)}")

    def strike(fault, own):
        own.last(0, 1)
        fault(own)

    scenes = [replace(scene, random=Random(scene.random.random())) for _ in chosen]
    with ThreadPoolExecutor(len(chosen)) as threads:
        list(threads.map(strike, chosen.values(), scenes))


def kill_server(server, scene):
    server.kill()
    scene.see_a_worker_wait()
    server.start()


def cut_connections(relays, scene):
    def cut():
        for relay in relays:
            relay.cut()

    see_more(lambda: sum(relay.connections for relay in relays), cut)


def partition(relays, scene):
    """Nothing passes and nothing closes. Afterwards new connections work, and the old ones stay dead."""
    for relay in relays:
        relay.partition()
    try:
        scene.see_standstill()
        scene.last(1, 4)
    finally:
        for relay in relays:
            relay.heal()


def raise_memory_alarm(node, scene):
    see_more(
        lambda: node.log().count("memory resource limit alarm set"),
        lambda: node.ctl("set_vm_memory_high_watermark", "0"),
    )
    # A connection is "blocking" until it tries to publish. In a cluster, this lists every node's.
    wait_until(lambda: "blocked" in node.ctl("list_connections", "state").split(), within=PATIENCE)
    scene.last(0, 2)
    node.ctl("set_vm_memory_high_watermark", "0.6")


def delete_queue(node, scene):
    """The reviews in it are gone for good. Their transfers must end all the same, by their timeouts."""

    def delete():
        with plain_channel(node.url) as channel:
            channel.queue_delete("reviews")

    see_more(lambda: times_logged(scene.reviews, "Consuming again"), delete)
    # RabbitMQ can wedge a quorum queue if it is killed just after making it.
    scene.last(1.5, 2)


def lose_node(nodes, scene):
    node = scene.random.choice(nodes)
    witness = next(other for other in nodes if other is not node)
    see_more(lambda: witness.log().count(f"node {node.node} down"), node.kill)
    scene.see_recovery()
    node.start()


def step_down(replicas, scene):
    see_more(lambda: replicas.primary().command("replSetGetStatus")["term"], replicas.step_down)


def kill_primary(replicas, scene):
    old = replicas.primary()
    old.kill()
    assert replicas.primary() is not old
    scene.see_recovery()
    old.start()


def fail_over(pair, scene):
    pair.primary.kill()
    scene.see_a_worker_wait()
    pair.promote()
