"""What answers request lines and tells which models it has. `cluster/pool.py` has one more, for Ray."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.text import Text

from ...protocol.errors import DuoscoreError, StartupError, WorkerLost
from ...protocol.provenance import Provenance
from ...protocol.read_ahead import READ_AHEAD_LINES, WINDOW_BYTES, WINDOW_LINES
from ..api.client import Client
from ..api.local import Coordinator
from ..api.methods import Scorer
from ..api.window import Submit
from ..commands.display import plain
from ..commands.request_options import NO_OPTIONS, RequestOptions
from ..supervision.description import Description
from ..supervision.isolation import fetch_models
from ..supervision.settings import CoordinatorSettings, RunSettings


class Backend:
    """Starts only when a line is submitted, or when `describe` cannot do without it."""

    # How many lines to keep in flight.
    window = WINDOW_LINES

    def __init__(self, submit: Submit | None = None) -> None:
        """`submit` is that of a `Coordinator` or a `Client` which the caller has opened, and will close."""
        self._submit, self._to_close, self.loading_s = submit, ExitStack(), 0.0
        self._described: Description | None = None

    def describe(self, earlier: Sequence[Provenance] = ()) -> Description:
        """What a worker would decide, such as its default scheme, is taken from `earlier` runs of the same models."""
        planned = self.planned() if earlier and not self._described else None
        if planned and (provenance := planned.provenance.confirmed_by(earlier)):
            if planned.calibration:
                planned.calibration.check_models(provenance.K, provenance.U)
            self._described = planned.with_provenance(provenance)
        if not self._described:
            self._submit, self._described = self._start()
        return self._described

    def planned(self) -> Description | None:
        """As much as is known without starting, if anything is."""
        return None

    def submit(self, line: bytes) -> Future[bytes]:
        if not self._submit:
            since = time.monotonic()
            submit, started = self._start()
            self.loading_s = time.monotonic() - since
            if self._described and (changed := self._described.provenance.differences(started.provenance)):
                raise StartupError(
                    f"the stored answers are of other models than those that have loaded: {'; '.join(changed.values())}"
                    ". Name the earlier --scheme to go on with those answers, or the new one to compute them again"
                )
            self._submit, self._described = submit, self._described or started
        return self._submit(line)

    def check(self, error: DuoscoreError) -> None:
        """Raises `StartupError` if a reply's error means that no request can be answered any more.

        Error rows for all the rest would count as done, and a resumed run would never score them.
        """

    def close(self) -> None:
        self._to_close.close()

    def _start(self) -> tuple[Submit, Description]:
        raise NotImplementedError


class Local(Backend):
    """A supervised worker of the command's own. It does not start if its models refuse the run's `options`."""

    # Two batches are on the device and a third is being stored, while a whole fourth must be waiting.
    window = 2 * READ_AHEAD_LINES

    def __init__(self, settings: CoordinatorSettings, messages: Console, options: RequestOptions = NO_OPTIONS) -> None:
        super().__init__()
        self._settings, self._messages, self._options = settings, messages, options
        self._planned: Description | None = None

    def planned(self) -> Description:
        if not self._planned:
            fetch_models(self._settings)
            self._planned = Description.of(self._settings)
        return self._planned

    def check(self, error: DuoscoreError) -> None:
        if cause := self._coordinator.refusal:
            raise StartupError(str(cause))

    def _start(self) -> tuple[Submit, Description]:
        # The window is what bounds a file's queue, and no row may be refused for want of room.
        room = {"max_queue": 4 * self.window, "max_queue_bytes": 4 * (WINDOW_BYTES + self._settings.max_line_bytes)}
        self._coordinator = coordinator = start_worker(self._settings.model_copy(update=room), self._messages)
        self._to_close.callback(coordinator.close, drain=False)
        self._options.try_on(coordinator.submit)
        return coordinator.submit, coordinator.describe()


class Service(Backend):
    """`--server`."""

    def __init__(self, settings: RunSettings, messages: Console, options: RequestOptions) -> None:
        super().__init__()
        self._settings, self._messages, self._options = settings, messages, options

    def check(self, error: DuoscoreError) -> None:
        if isinstance(error, WorkerLost):
            with _naming_the_server():
                self._client.describe()  # It fails if the service is gone, and not if one row has cost it a worker.

    def _start(self) -> tuple[Submit, Description]:
        endpoint, keys = self._settings.server or "", self._settings.curve_keys
        with self._messages.status(plain(f"Waiting for {endpoint}")), _naming_the_server():
            self._client = client = _OneConnection(endpoint, curve_keys=keys)
            self._to_close.callback(client.close, drain=False)
            described = client.describe()
        _show_models(client, self._messages)
        self._options.try_on(client.submit)
        return client.submit, described


@contextmanager
def _naming_the_server() -> Iterator[None]:
    try:
        yield
    except DuoscoreError as error:
        raise StartupError(f"--server: {error}") from None


class _OneConnection(Client):
    """Does not reconnect, since a service that comes back may have other models."""

    _lost: str | None = None

    def _objection(self, line: bytes) -> DuoscoreError | None:
        return WorkerLost(self._lost) if self._lost else super()._objection(line)

    def _lose(self, cause: str) -> None:
        self._lost = self._lost or (cause if self._greeted.is_set() else None)
        super()._lose(cause)


def backend_of(settings: CoordinatorSettings, messages: Console, options: RequestOptions) -> Backend:
    if isinstance(settings, RunSettings) and settings.server:
        return Service(settings, messages, options)
    return Local(settings, messages, options)


def start_worker(settings: CoordinatorSettings, messages: Console) -> Coordinator:
    fetch_models(settings)  # Before the spinner, since a download draws bars of its own.
    with messages.status(plain(f"Loading {' and '.join(model.name for model in settings.models())}")):
        coordinator = Coordinator(**settings.model_dump(include=set(CoordinatorSettings.model_fields)))
    _show_models(coordinator, messages)
    return coordinator


def _show_models(scorer: Scorer, messages: Console) -> None:
    if messages.is_terminal and scorer.ready:
        messages.print(Text("\n").join(plain(line, "dim") for line in scorer.ready.in_words()) + "\n")
