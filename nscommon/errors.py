"""The errors that users see. Each names the file, the cause and the next step, on one line."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

_logger = logging.getLogger(__name__)


class ProfileError(Exception):
    """Base of every error that nsysan and ncuan raise on purpose."""

    exit_code = 2

    def __init__(self, subject: str, cause: str, next_step: str) -> None:
        super().__init__(subject, cause, next_step)
        self.subject = subject
        self.cause = cause
        self.next_step = next_step

    def __str__(self) -> str:
        return f"{self.subject}: {self.cause}. {self.next_step}"


class UnreadableInput(ProfileError):
    """The file is missing, damaged, or not a profile."""


class UsageError(ProfileError):
    """An argument is wrong, or an output cannot be written."""


class MissingData(ProfileError):
    """The profile is readable, but lacks what the analysis needs."""

    exit_code = 3


@contextmanager
def skip_if_missing_data(activity: str) -> Iterator[None]:
    """Suppress `MissingData`, and log at debug level why `activity` was skipped."""
    try:
        yield
    except MissingData as error:
        _logger.debug("Skipped %s: %r", activity, str(error))
