"""A worker's log, when the application sets logging up for itself."""

import subprocess
import sys

import pytest

from tests.waiting import wait_until

START = """
import logging, logging.config, io, sys, structlog
from servicebus.hosting.output import LogFormat, LogLevel, configure_logging
from servicebus.logs import get_logger

configure_logging(LogLevel.INFO, LogFormat.TEXT)
ours = get_logger("servicebus.pipeline.failures")
CONSOLE = {"console": {"class": "logging.StreamHandler"}}

def configure(**settings):
    logging.config.dictConfig({"version": 1, **settings})
"""
END = """
ours.info("bus " + "info")
ours.error("bus " + "error")
logging.getLogger("shop").warning("from " + "logging")
try:
    raise ValueError("the " + "cause")
except ValueError:
    structlog.get_logger("shop").exception("from " + "structlog")
"""
LINES = ["bus info", "bus error", "from logging", "from structlog", "ValueError: the cause"]
FILE = r"[loggers]\nkeys=root\n[handlers]\nkeys=\n[formatters]\nkeys=\n[logger_root]\nhandlers=\n"
SET_UPS = {
    "disables loggers": "configure()",
    "empties the root": "configure(root={'level': 'INFO'})",
    "replaces the root's handler": "configure(handlers=CONSOLE, root={'handlers': ['console']})",
    "gives loggers handlers": (
        "own = {'handlers': ['console']}\n"
        "configure(handlers=CONSOLE, loggers={'servicebus': own, 'shop': own})"
    ),
    "prints only errors": (
        "CONSOLE['console']['level'] = 'ERROR'\n"
        "configure(handlers=CONSOLE, loggers={'servicebus': {'handlers': ['console']}})"
    ),
    "adds to the root": "logging.root.addHandler(logging.StreamHandler(sys.stdout))",
    "reads a file": f"logging.config.fileConfig(io.StringIO('{FILE}'))",
    "has structlog print": "structlog.configure(logger_factory=structlog.PrintLoggerFactory())",
    "has structlog render": "structlog.configure([structlog.processors.JSONRenderer()])",
    "has structlog wrap": "structlog.configure([structlog.stdlib.ProcessorFormatter.wrap_for_formatter])",
}


def counts_after(set_up):
    command = [sys.executable, "-c", f"{START}\n{set_up}\n{END}"]
    output = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    return [output.count(line) for line in LINES]


@pytest.mark.slow
@pytest.mark.parametrize("name", SET_UPS)
def test_no_line_is_lost_or_doubled_when_the_application(name):
    assert counts_after(SET_UPS[name]) == [1] * len(LINES)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("choice", "counts"),
    [
        ("configure(loggers={'servicebus': {'level': 'ERROR'}})", [0, 1]),
        ("configure(loggers={'servicebus': {'propagate': False}})", [0, 1]),
        ("logging.getLogger('servicebus.pipeline.failures').disabled = True", [0, 0]),
    ],
)
def test_a_choice_that_names_our_loggers_holds(choice, counts):
    assert counts_after(choice)[:2] == counts


def test_a_parked_message_is_logged_under_djangos_logging_setting(project):
    with (project.path / "app.py").open("a") as module:
        module.write(
            "import django, django.conf\n"
            "django.conf.settings.configure(LOGGING={'version': 1})\n"
            "django.setup()\n"
        )
    project.touch("broken")
    message_id = project.send("Add", key="k-1")
    service = project.start()

    [line] = wait_until(lambda: service.logged("poison queue"), within=10)

    assert line["message_id"] == message_id
