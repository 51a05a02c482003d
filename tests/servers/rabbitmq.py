"""A private RabbitMQ: a pytest plugin, and a plain module for benchmarks and fault runs."""

import base64
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.servers.programs import MissingProgram, find_program, free_port, skip_or_fail
from tests.waiting import wait_until

USER, PASSWORD = "tester", "s3cret-word"

# The pipe on standard input closes when this process dies, however it dies. That ends the child's group.
_TETHER = 'exec 3<&0; (read _ <&3; kill -9 0) & exec "$@" </dev/null 3<&-'


class RabbitMq:
    """One node. `with RabbitMq() as server:` starts it, and afterwards removes every trace of it.

    `config` holds lines of rabbitmq.conf. `package` and `folder` ask for a conda package, such as
    "rabbitmq-server=3.13.7". `tls` is the paths of a certificate and its key, to serve on `tls_port`.
    `management=False` leaves out the HTTP API, and with it `api` and `vhost`.
    """

    def __init__(
        self, config=None, *, package="rabbitmq-server", folder=None, tls=None, management=True, peer=None
    ):
        self._programs = find_program("rabbitmq-server", package, folder=folder).parent
        self.directory = Path(tempfile.mkdtemp(prefix="servicebus-rabbitmq-"))
        self.port, self.tls_port, self.http_port, self._dist_port, epmd_port = (free_port() for _ in range(5))
        self.node = f"rabbit{self.port}@localhost"
        self.url = self.url_of("%2F")
        self._peer = peer
        self._epmd_port = peer._epmd_port if peer else epmd_port
        self._cookie = peer._cookie if peer else uuid.uuid4().hex
        self._epmd = self._server = None
        self._configure(config or {}, tls, management)

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()

    def url_of(self, vhost):
        return f"amqp://{USER}:{PASSWORD}@127.0.0.1:{self.port}/{vhost}"

    def start(self):
        """Start it, on the same ports and data as before, and wait until it takes connections."""
        if self._epmd is None and self._peer is None:
            self._epmd = self._spawn("epmd")
            wait_until(lambda: _listening(self._epmd_port))
        self._server = self._spawn("rabbitmq-server")
        ports = [self.port, self.http_port] if self._management else [self.port]
        wait_until(lambda: self._server.poll() is not None or all(map(_listening, ports)), within=120)
        assert self._server.poll() is None, f"RabbitMQ did not start:\n{self.log()[-4000:]}"
        return self

    def stop(self):
        """Shut it down in good order."""
        if self._server is not None:
            os.kill(self.pid, signal.SIGTERM)
            self._server.wait(60)
            self.kill()

    def kill(self):
        """As `kill -9`."""
        if self._server is not None:
            _end(self._server)
            self._server = None
            wait_until(lambda: not _listening(self.port) and not _listening(self._dist_port))

    def restart(self):
        self.stop()
        self.start()

    def close(self):
        self.kill()
        if self._epmd is not None:
            _end(self._epmd)
            self._epmd = None
        shutil.rmtree(self.directory, ignore_errors=True)

    @property
    def pid(self):
        """The Erlang machine's process id."""
        return int((self.directory / "pid").read_text())

    def log(self):
        return (self.directory / "output.log").read_text(errors="replace")

    def ctl(self, *arguments):
        """What rabbitmqctl prints. It takes about a second, so prefer `api`."""
        command = [self._programs / "rabbitmqctl", "--quiet", "--node", self.node, *arguments]
        done = subprocess.run(command, env=self._environment(), capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, f"rabbitmqctl {arguments} failed:\n{done.stdout}{done.stderr}"
        return done.stdout

    def api(self, method, path, body=None):
        """Call the management API, as in `api("DELETE", "queues/<vhost>/<name>")`."""
        login = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.http_port}/api/{path}",
            data=None if body is None else json.dumps(body).encode(),
            headers={"Authorization": f"Basic {login}", "Content-Type": "application/json"},
            method=method,
        )
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=60) as response:
            return json.loads(response.read() or "null")

    @contextlib.contextmanager
    def vhost(self):
        """The URL of a new, empty virtual host."""
        name = f"test-{uuid.uuid4().hex[:12]}"
        self.api("PUT", f"vhosts/{name}", {})
        self.permit(self.url_of(name))
        try:
            yield self.url_of(name)
        finally:
            if self._server is not None:
                self.api("DELETE", f"vhosts/{name}")

    def permit(self, url, *, configure=".*", write=".*", read=".*"):
        """Set what the URL's user may do in its virtual host."""
        parts = urlsplit(url)
        rights = {"configure": configure, "write": write, "read": read}
        self.api("PUT", f"permissions{parts.path}/{parts.username}", rights)

    def set_policy(self, url, definition, *, pattern=".*", name="plan", priority=0, operator=False):
        kind = "operator-policies" if operator else "policies"
        policy = {"pattern": pattern, "definition": definition, "apply-to": "queues", "priority": priority}
        self.api("PUT", f"{kind}{urlsplit(url).path}/{name}", policy)

    def limit_queues(self, url, most):
        self.api("PUT", f"vhost-limits{urlsplit(url).path}/max-queues", {"value": most})

    def _configure(self, config, tls, management):
        self._management = management
        settings = {
            "listeners.tcp.1": f"127.0.0.1:{self.port}",
            "default_user": USER,
            "default_pass": PASSWORD,
            "log.console": "true",
            "log.file": "false",
        }
        if management:
            settings["management.tcp.ip"] = "127.0.0.1"
            settings["management.tcp.port"] = self.http_port
            settings["management_agent.disable_metrics_collector"] = "true"
        if tls:
            settings["listeners.ssl.1"] = f"127.0.0.1:{self.tls_port}"
            settings["ssl_options.certfile"], settings["ssl_options.keyfile"] = tls
            settings["ssl_options.verify"] = "verify_none"
        lines = [f"{name} = {value}\n" for name, value in (settings | config).items()]
        (self.directory / "rabbitmq.conf").write_text("".join(lines))
        (self.directory / "plugins").write_text("[rabbitmq_management]." if management else "[].")
        (self.directory / "rabbitmq-env.conf").touch()
        (self.directory / ".erlang.cookie").touch(0o600)
        (self.directory / ".erlang.cookie").write_text(self._cookie)

    def _environment(self):
        return {
            "PATH": f"{self._programs}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(self.directory),
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(self._epmd_port),
            "ERL_CRASH_DUMP_SECONDS": "0",
            # For every Erlang program, rabbitmqctl too. Spinning schedulers would starve the tests.
            "ERL_AFLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"
            f" -setcookie {self._cookie} +sbwt none +sbwtdcpu none +sbwtdio none",
            "RABBITMQ_NODENAME": self.node,
            "RABBITMQ_DIST_PORT": str(self._dist_port),
            "RABBITMQ_CONF_ENV_FILE": str(self.directory / "rabbitmq-env.conf"),
            "RABBITMQ_CONFIG_FILE": str(self.directory / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.directory / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.directory / "data"),
            "RABBITMQ_LOG_BASE": str(self.directory / "logs"),
            "RABBITMQ_PID_FILE": str(self.directory / "pid"),
        }

    def _spawn(self, program):
        with (self.directory / "output.log").open("ab") as output:
            return subprocess.Popen(
                ["sh", "-c", _TETHER, "sh", program],
                env=self._environment(),
                cwd=self.directory,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )


@contextlib.contextmanager
def cluster(size=3, config=None, **options):
    """Running nodes that form one cluster. `";".join(node.url for node in nodes)` is its failover URL."""
    with contextlib.ExitStack() as stack:
        nodes = []
        for _ in range(size):
            nodes.append(RabbitMq(config, peer=nodes[0] if nodes else None, **options))
            stack.callback(nodes[-1].close)
        first, *others = nodes
        first.start()
        with ThreadPoolExecutor() as pool:
            list(pool.map(RabbitMq.start, others))
        for node in others:
            node.ctl("stop_app")
            node.ctl("join_cluster", first.node)
            node.ctl("start_app")
        yield nodes


def _end(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.stdin.close()
    process.wait()


def _listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def rabbitmq_or_skip(config=None, **options):
    """For a test or fixture that needs a server of its own: `with rabbitmq_or_skip() as server:`."""
    try:
        return RabbitMq(config, **options)
    except MissingProgram as missing:
        return skip_or_fail(missing)


@pytest.fixture(scope="session")
def rabbitmq():
    """Shared by the whole run. A test that stops it or raises an alarm must put it right again."""
    with rabbitmq_or_skip() as server:
        yield server


@pytest.fixture
def amqp_url(rabbitmq):
    """A virtual host of this test's own. The URL has no query, so `?options` can be appended."""
    with rabbitmq.vhost() as url:
        yield url


@pytest.fixture(scope="session")
def rabbitmq_3():
    """The last release before 4.0, shared like `rabbitmq`."""
    with rabbitmq_or_skip(package="rabbitmq-server=3.13.7", folder="rabbitmq-3.13") as server:
        yield server
