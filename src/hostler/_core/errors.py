"""The errors that Hostler raises on purpose."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

NEEDS_UNIX = "Hostler needs Linux or macOS: on Windows, use it in WSL (`wsl --install`)"


class UsageError(ValueError):
    """An option, an argument or a file is wrong. A command prints the message alone, and exits with status 2.

    Example:
        >>> try:
        ...     hostler.run("train.py", wrokers=2)
        ... except hostler.UsageError as error:
        ...     print(error)
        hostler.run: there is no option "wrokers"; did you mean workers?
    """


class UnavailableError(UsageError):
    """A host, a scheduler or a service cannot be reached, or refuses for now. The same call may work later.

    Example:
        >>> def run_when_reachable(target, **options):
        ...     while True:
        ...         try:
        ...             return hostler.run(target, **options)
        ...         except hostler.UnavailableError:
        ...             time.sleep(60)
    """


class FatalRunError(RuntimeError):
    """A failure that its message explains in full: the run fails, and shows no traceback."""


class RunFailed(RuntimeError):
    """A run failed. The message holds the first failure: rank, host, traceback or signal, and log.

    `hostler.run` raises it if a worker died. If a worker raised an exception, it is that exception's `__cause__`.

    Example:
        >>> try:
        ...     hostler.run(lambda: 1 / 0)
        ... except ZeroDivisionError as error:
        ...     isinstance(error.__cause__, hostler.RunFailed)
        True
    """


@contextmanager
def naming(place: object) -> Iterator[None]:
    """Put the option, parameter, key or file before the message of any UsageError."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return `; did you mean X?` for the known word closest to this one, or nothing."""
    import difflib

    by_lower_case = {candidate.lower(): candidate for candidate in known}
    # Leading dashes would make any two short flags look alike.
    by_stem = {lower.lstrip("-"): candidate for lower, candidate in by_lower_case.items()}
    close = difflib.get_close_matches(word.lower().lstrip("-"), by_stem, n=1)
    return f"; did you mean {by_stem[close[0]]}?" if close else ""
