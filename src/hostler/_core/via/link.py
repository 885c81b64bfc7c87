"""The connection to the host of `--via`. A process keeps it between requests, and makes it again when it breaks."""

from __future__ import annotations

import atexit
import math
import queue
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from hostler._core import boot
from hostler._core.backends.ssh.client import CONNECT_SECONDS, SshStreams, ssh_command
from hostler._core.backends.transport import RemoteChannel, python_command
from hostler._core.errors import UnavailableError, UsageError
from hostler._core.job.hosts import parse_hosts
from hostler._core.protocol import messages
from hostler._core.sync.trees import Entries

R = TypeVar("R")

_SILENCE_SECONDS = 5  # The host pings every second.
_LOST_PACKET_SECONDS = 1  # After which TCP sends its first packet again.
# During an outage a new try begins this often, since one that hangs would notice the network's return seconds late.
_RETRY_SECONDS, _PATIENCE_IN_AN_OUTAGE, _OUTAGE_SECONDS = 0.7, 0.5, 5.0
# A host that has turned the user away is asked seldom, or it might ban this machine.
_REFUSED, _RETRY_SECONDS_IF_REFUSED = re.compile(r"denied|authentication|[Hh]ost key|its Python"), 60.0


class Link:
    """One connection, on which requests are answered in order. One thread uses it at a time."""

    def __init__(
        self,
        host: str,
        ssh_port: int | None,
        command: Sequence[str],
        packages: Sequence[str] = (),
        seconds: int = CONNECT_SECONDS,
    ) -> None:
        """`command` starts Python there, and `packages` are sent along with Hostler."""
        self.host = host
        self.answers_within = CONNECT_SECONDS  # Seconds that are ample for the host's first answer, by this link's.
        self._began: float | None = time.monotonic()
        self.synced: tuple[str, Entries] | None = None  # The folder of the last sync, and what both ends know of it.
        options = ["ServerAliveInterval=5"]  # Else an ssh that outlives this process may hang for hours.
        streams = SshStreams(ssh_command(parse_hosts(host)[0], ssh_port, command, options, seconds))
        self._channel = RemoteChannel(streams, {}, main=boot.VIA_HOST, packages=packages, silence=_SILENCE_SECONDS)
        self._decoder = messages.Decoder[messages.Ping | messages.Progress | messages.Reply]()
        self._arrived: list[messages.Ping | messages.Progress | messages.Reply] = []

    def connect(self) -> Link:
        self._receive()
        return self

    def send(self, message: messages.Message) -> None:
        self._channel.send(messages.encode(message))

    def reply(self, say: Callable[[str], object] = lambda _: None) -> messages.Reply:
        """Wait for the next reply."""
        while True:
            while self._arrived:
                if isinstance(message := self._arrived.pop(0), messages.Reply):
                    return message
                if isinstance(message, messages.Progress):
                    say(message.text)
            self._receive()

    def value(self, request: messages.Request[R], reply: messages.Reply) -> R:
        try:
            return request.value_of(reply)
        except (OSError, UsageError) as error:
            raise UsageError(f"on {self.host}: {error}") from None

    def ask(self, request: messages.Request[R], say: Callable[[str], object] = lambda _: None) -> R:
        self.send(request)
        return self.value(request, self.reply(say))

    def close(self) -> None:
        self._channel.close()

    def _receive(self) -> None:
        if not (received := self._channel.receive()):
            self.close()
            ending = self._channel.explain_end()
            if "status 127" in ending:  # As from a shell that does not find the program.
                raise UsageError(f"{self.host} has no such Python ({ending}): name one with --python")
            hint = f"; `ssh {self.host} true` must work without a prompt" if _REFUSED.search(ending) else ""
            raise UnavailableError(f"{self.host} cannot be reached: {ending}{hint}")
        if self._began is not None:
            # That time had the login and Python's start in it too, of which ssh's limit covers neither.
            ample = math.ceil(time.monotonic() - self._began) + _LOST_PACKET_SECONDS
            self.answers_within, self._began = min(ample, CONNECT_SECONDS), None
        self._arrived += self._decoder.feed(received)


class _KeptLink:
    """The link to one host that this process keeps, and its tries to make a new one."""

    def __init__(self, make: Callable[[int], Link]) -> None:
        self.lock = threading.Lock()
        self.link: Link | None = None
        self._make = make
        self._results: queue.SimpleQueue[Link | UsageError] = queue.SimpleQueue()
        self._next_try, self._last_asked = 0.0, 0.0
        self._problem: UsageError | None = None
        self._was_hasty = False  # The problem may only be that the host was given too little time.

    def connect(self, hasty_seconds: int | None) -> Link:
        """Return a new link. During an outage it waits at most a moment, while the tries go on in the background.

        A caller that can do without the host gives `hasty_seconds`, which are all that the first try waits.
        """
        now = time.monotonic()
        is_known = self._problem is not None and (hasty_seconds or not self._was_hasty)
        is_outage = is_known and now - self._last_asked < _OUTAGE_SECONDS
        if not is_outage:
            self._results, self._problem = queue.SimpleQueue(), None
        patience: float | None = 0
        if not is_outage or now >= self._next_try:
            seconds = hasty_seconds if hasty_seconds and not self._next_try else CONNECT_SECONDS
            self._was_hasty, self._next_try = seconds < CONNECT_SECONDS, now + _RETRY_SECONDS
            patience = _PATIENCE_IN_AN_OUTAGE if is_outage else None
            threading.Thread(target=self._try, args=[self._results, seconds], name="hostler-via", daemon=True).start()
        with suppress(queue.Empty):
            while not self.link:
                result = self._results.get(timeout=patience)
                if isinstance(result, Link):
                    self.link, self._problem, self._was_hasty = result, None, False
                    return result
                if not is_outage:
                    self._next_try = time.monotonic() + _RETRY_SECONDS
                self.on_broken(result)
                if not is_outage:
                    break
        self._last_asked = time.monotonic()
        assert self._problem
        raise self._problem

    def on_broken(self, problem: UsageError) -> None:
        self.link, self._problem, self._last_asked = None, self._problem or problem, time.monotonic()
        if _REFUSED.search(str(problem)):
            self._problem, self._next_try = problem, time.monotonic() + _RETRY_SECONDS_IF_REFUSED
            self._was_hasty = False

    def close_spares(self) -> None:
        """Close what other tries have connected since."""
        while not self._results.empty():
            if isinstance(result := self._results.get(), Link):
                result.close()

    def _try(self, results: queue.SimpleQueue[Link | UsageError], seconds: int) -> None:
        try:
            results.put(self._make(seconds).connect())
        except UsageError as error:
            results.put(error)


_kept: dict[tuple[Any, ...], _KeptLink] = {}


@contextmanager
def kept_link(host: str, ssh_port: int | None, python: str | None, hasty_seconds: int | None = None) -> Iterator[Link]:
    """Lend this process's link to a host. It is dropped if the block fails, since replies may be on their way."""
    command = python_command(python, may_be_missing=True)  # Any Python can copy files.
    kept = _kept.setdefault(
        (host, ssh_port, python), _KeptLink(lambda seconds: Link(host, ssh_port, command, (), seconds))
    )
    with kept.lock:
        link = kept.link or kept.connect(hasty_seconds)
        kept.close_spares()
        try:
            yield link
        except BaseException as error:
            kept.link = None
            link.close()
            if isinstance(error, UnavailableError):
                kept.on_broken(error)
            raise


@atexit.register
def _close_kept() -> None:
    for kept in _kept.values():
        if kept.link and not kept.lock.locked():
            kept.link.close()
