"""What answers a file's rows in order: a worker of the command's own, or a running service."""

from collections.abc import Iterable
from concurrent.futures import Future

from pydantic import ValidationError

from ...protocol.errors import DuoscoreError, StartupError, WorkerLost
from ...protocol.link.frames import DESCRIBE, error_of
from ...protocol.read_ahead import READ_AHEAD_LINES, WINDOW_BYTES
from ..api.calls import encode, once_admitted, wait
from ..api.client import Client
from ..api.local import Coordinator
from ..commands.request_options import NO_OPTIONS, RequestOptions
from ..supervision.settings import CoordinatorSettings, RunSettings
from ..tables import Row
from .record import Loaded
from .row_replies import Replies, replies_to, windowed


class RowScorer(Coordinator):
    """A coordinator for files. It does not start if its models refuse the file's `options`."""

    def __init__(self, settings: CoordinatorSettings, options: RequestOptions = NO_OPTIONS) -> None:
        self._options = options
        # Reading ahead is what bounds a file's queue, and no row may be refused for want of room. Ray runs two windows.
        room = {"max_queue": 4 * READ_AHEAD_LINES, "max_queue_bytes": 4 * (WINDOW_BYTES + settings.max_line_bytes)}
        super().__init__(**settings.model_copy(update=room).model_dump(include=set(CoordinatorSettings.model_fields)))

    async def _open(self) -> None:
        await super()._open()
        self._first_ready = await self._supervisor.started()
        if self._options.fields:
            self._options.check_reply(await self._submit(_trial(self._options), None))

    def loaded(self) -> Loaded:
        return Loaded.of(self._settings, self._options, self._first_ready)

    def replies(self, rows: Iterable[Row]) -> Replies:
        """Each row with its reply line, in order. Raises `StartupError` once no worker can be had."""
        return replies_to(rows, self._settings, self.submit, self.result)

    def result(self, line: bytes, coming: Future[bytes]) -> bytes:
        """Waits for the reply to a line that was submitted."""
        # Error rows for all the rest would count as done, and a resumed run would never score them.
        if error_of(reply := coming.result()) and (cause := self._supervisor.backlog.refusal):
            raise StartupError(str(cause))
        return reply


class RemoteRowScorer(Client):
    """The same for `--server`. It ends with its connection, since a service that comes back may have other models."""

    def __init__(self, settings: RunSettings, options: RequestOptions = NO_OPTIONS) -> None:
        assert settings.server
        self._limits, self._options = settings, options
        self._lost: str | None = None
        try:
            super().__init__(settings.server, curve_keys=settings.curve_keys)
        except WorkerLost as error:
            raise StartupError(f"--server: {error}") from None
        try:
            self._described = self._describe()
            if options.fields:
                options.check_reply(self.result(line := _trial(options), self.submit(line)))
        except BaseException:
            self.close(drain=False)
            raise

    def loaded(self) -> Loaded:
        origin = self._described.origin
        origin = origin.model_copy(update={"options": self._options.recorded() | origin.options})
        return self._described.model_copy(update={"origin": origin})

    def replies(self, rows: Iterable[Row]) -> Replies:
        return replies_to(rows, self._limits, windowed(self.submit), self.result)

    def result(self, line: bytes, coming: Future[bytes]) -> bytes:
        if isinstance(error_of(reply := once_admitted(self.submit, line, coming)), WorkerLost):
            self._describe()  # It raises if the service is gone, and not if this one row has cost it two workers.
        return reply

    def _describe(self) -> Loaded:
        """Waits while the service loads its models."""
        reply = wait(self.submit(DESCRIBE))
        if isinstance(error := error_of(reply), WorkerLost):
            raise StartupError(f"--server: {error}")
        try:
            return Loaded.model_validate_json(reply)
        except ValidationError:
            raise StartupError(
                f"--server: {self._endpoint} does not describe its models; start it with `duoscore serve --zmq`"
            ) from None

    def _objection(self, line: bytes) -> DuoscoreError | None:
        return WorkerLost(self._lost) if self._lost else super()._objection(line)

    def _lose(self, cause: str) -> None:
        self._lost = self._lost or (cause if self._greeted.is_set() else None)
        super()._lose(cause)


def _trial(options: RequestOptions) -> bytes:
    """The worker knows what each format takes, and `explain` asks it without running a model.

    It covers only questions, so under --kind the smallest request itself is run.
    """
    return encode({"_kind": "explain"} | options.smallest_request())
