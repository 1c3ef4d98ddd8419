"""The queue's errors. The REST API maps each to an HTTP status."""

from typing import ClassVar

from offab.errors import InputError


class UnknownEntry(InputError):
    """The queue has no such candidate, or no such version of it."""


class WrongState(InputError):
    """The entry's state doesn't allow the action."""


class ConfirmationRequired(InputError):
    """A result is recorded only with the flag `parameter`. A form shows `cause` and a checkbox."""

    parameter: ClassVar[str]
    condition: ClassVar[str]

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return (
            f"{self.cause} {self.condition}, pass --{self.parameter} to the command, or set "
            f"`{self.parameter}` to true in Python or REST."
        )


class ImplausibleResult(ConfirmationRequired):
    """An online result is so large that recording it requires `confirm`."""

    parameter, condition = "confirm", "If it is correct"


class ResultExists(ConfirmationRequired, WrongState):
    """The entry has another result, so recording this one requires `replace`."""

    parameter, condition = "replace", "To correct it"


class QueueUnavailable(ConnectionError):
    """The database is unreachable or locked. Nothing was changed, and a retry may succeed."""
