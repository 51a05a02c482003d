"""The worker processes of a run."""

import shutil
from pathlib import Path

from tests.chaos import bank
from tests.hosting.project import COMMAND, Project
from tests.servers.programs import MissingProgram, free_port

WORKERS = 3


def faketime_library():
    if library := next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None):
        return library
    raise MissingProgram("libfaketime is not installed")


class Services:
    """`bank` and `reviews`, and whatever a fault starts beside them. `exits` kills them all."""

    def __init__(self, exits, folder, transport, store):
        self.folder = folder
        self.version = 0
        self._exits = exits
        self._project = Project(folder)
        self._environment = self._project.env | {"SERVICEBUS_TRANSPORT": transport, "SERVICEBUS_STORE": store}
        shutil.copy(bank.__file__, folder)
        self.bank, self.reviews = self.launch("bank:bus"), self.launch("bank:reviews", workers=1)
        for service in self.lasting:
            service.wait_ready()

    @property
    def lasting(self):
        return self.bank, self.reviews

    def launch(self, target, workers=WORKERS, **environment):
        self._project.env = self._environment | {"BANK_VERSION": str(self.version)} | environment
        port = free_port()
        options = ["--workers", str(workers), "--health-port", str(port), "--wait", "60"]
        service = self._project.launch([*COMMAND, "run", target, *options], port)
        self._exits.callback(service.process.wait)
        self._exits.callback(service.process.kill)
        return service


def stop_cleanly(service):
    assert service.stop() == 0, f"The workers did not stop cleanly: {service.log}"
