"""These errors carry a code for programs to act on. None quotes a payload."""

from servicebus.errors import ConfigurationError, TerminalError


class WorkflowError(TerminalError):
    """A start, a payload or an operator's action was refused. Nothing has changed, and no retry helps."""

    def __init__(self, code: str, text: str, step: str | None = None) -> None:
        super().__init__(code, text, step)
        self.code = code
        self.step = step

    def __str__(self) -> str:
        return f"{self.args[1]} ({self.code})"


class DefinitionError(WorkflowError, ConfigurationError):
    """A workflow, or its registration, is wrong."""
