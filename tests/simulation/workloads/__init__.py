"""The sagas that the simulation runs. To add one, subclass `Workload` and name it here."""

from tests.simulation.workloads.deploy import Deploy
from tests.simulation.workloads.scatter import Scatter
from tests.simulation.workloads.tally import Tally
from tests.simulation.workloads.trip import Trip
from tests.simulation.workloads.trouble import Trouble

WORKLOADS = {"process": Tally, "define_saga": Trip, "deploy": Deploy, "trouble": Trouble, "scatter": Scatter}
