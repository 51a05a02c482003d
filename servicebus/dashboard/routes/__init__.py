"""The JSON API's routes. Importing a module registers those that it has."""

from servicebus.dashboard.routes import calls, controls, overview, poison, sagas, search, workflows

__all__ = ["calls", "controls", "overview", "poison", "sagas", "search", "workflows"]
