"""One worker process, from its start to its end."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from typing import cast

from ...protocol.cli.options import as_arguments
from ...protocol.errors import StartupError
from ...protocol.link.frames import PING, PING_TAG, FrameReader, OnMessage, Pong, error_of, frame
from ...protocol.link.sockets import Dealer
from ...protocol.replies import Ready, Stats
from .isolation import worker_environment
from .settings import CoordinatorSettings

# A process that is stuck in the device's driver may never be reaped.
_EXIT_TIMEOUT_S = 60


class WorkerProcess(asyncio.SubprocessProtocol):
    """It is reached by frames on its stdin and stdout, or under `--transport zmq` on a private socket."""

    def __init__(self, settings: CoordinatorSettings, on_reply: OnMessage) -> None:
        self._settings, self._on_reply, self._loop = settings, on_reply, asyncio.get_running_loop()
        self._process: asyncio.SubprocessTransport | None = None
        self._dealer: Dealer | None = None
        self._stdout, self._reader = bytearray(), FrameReader()
        # None until something is sent in this turn of the loop.
        self._unwritten: list[bytes] | None = None
        self._first_line: asyncio.Future[bytes] = self._loop.create_future()
        self._ended: asyncio.Future[str] = self._loop.create_future()
        self._unanswered_pings = 0
        # From the answer to the latest ping.
        self._stalled_s = 0.0
        self.stats: Stats | None = None

    async def start(self, folder: str) -> Ready:
        arguments = [*as_arguments(self._settings), f"--parent={os.getpid()}"]
        if self._settings.transport == "zmq":
            arguments.append(f"--bind={self._connect()}")
        try:
            await self._loop.subprocess_exec(
                lambda: self,
                *[sys.executable, "-P", "-m", "duoscore.worker", *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=None,
                cwd=folder,
                env=worker_environment(),
                # Ctrl-C is the coordinator's to handle, and the worker's own children can be killed with it.
                start_new_session=True,
            )
        except OSError as error:
            raise StartupError(f"the worker could not be started: {error}") from None
        timeout = self._settings.start_timeout_s
        await asyncio.wait([self._first_line, self._ended], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if self._first_line.done():
            if error := error_of(self._first_line.result()):
                raise StartupError(str(error))
            return Ready.model_validate_json(self._first_line.result())
        if self._ended.done():
            raise StartupError(f"the worker {self._ended.result()} while loading")
        raise StartupError(f"the worker was not ready after {timeout:g} s (--start-timeout-s)")

    async def watch(self, ready: Ready) -> str:
        """Returns when the worker is of no more use, with what happened to it."""
        freeze_s = self._settings.freeze_timeout_s
        stall_s = self._settings.stall_timeout_s or (300 if ready.gpu else 3600)
        interval = min(1, freeze_s / 4)
        while not self._ended.done():
            # Pings are counted, not timed, so a pause of this process is not blamed on the worker.
            if self._unanswered_pings * interval >= freeze_s:
                return f"answered no ping for {freeze_s:g} s"
            if self._stalled_s > stall_s:
                return f"made no progress for {stall_s:g} s"
            self._unanswered_pings += 1
            self.send(PING_TAG, PING)
            await asyncio.wait([self._ended], timeout=interval)
        return self._ended.result()

    async def kill(self) -> None:
        """Returns once the process is gone, and with it its hold on the device."""
        if self._process:
            if self._process.get_returncode() is None:
                self._kill_group()
            await asyncio.wait([self._ended], timeout=_EXIT_TIMEOUT_S)
            self._process.close()
        if self._dealer:
            self._dealer.close()
            self._remove_socket()

    def send(self, tag: int, body: bytes) -> None:
        """A turn's first message goes down the pipe at once, and the others as one write at its end."""
        if self._dealer:
            self._dealer.send(tag, body)
        elif self._unwritten is None:
            self._write(frame(tag, body))
            self._unwritten = []
            self._loop.call_soon(self._end_turn)
        else:
            self._unwritten.append(frame(tag, body))

    def _connect(self) -> str:
        """An endpoint in a folder that only this user can enter.

        The folder goes as soon as the worker is connected, so nobody else can connect and a kill leaves no file.
        """
        folder = tempfile.mkdtemp(prefix="duoscore-")
        self._remove_socket = lambda *_: shutil.rmtree(folder, ignore_errors=True)
        self._dealer = Dealer(endpoint := f"ipc://{folder}/w", self._on_message, self._remove_socket)
        return endpoint

    def _on_message(self, tag: int, body: bytes) -> None:
        self._unanswered_pings = 0
        if tag == PING_TAG:
            pong = Pong.model_validate_json(body)
            self._stalled_s, self.stats = pong.stalled_s, pong.stats
        else:
            self._on_reply(tag, body)

    def _end_turn(self) -> None:
        if self._unwritten:
            self._write(b"".join(self._unwritten))
        self._unwritten = None

    def _write(self, data: bytes) -> None:
        # Cast, since uvloop's transports are no instances of asyncio's.
        stdin = cast(asyncio.WriteTransport | None, self._process and self._process.get_pipe_transport(0))
        if stdin and not stdin.is_closing():
            stdin.write(data)

    def _kill_group(self) -> None:
        assert self._process
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.get_pid(), signal.SIGKILL)

    # What asyncio calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._process = cast(asyncio.SubprocessTransport, transport)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if self._first_line.done():
            for tag, body in self._reader.feed(data):
                self._on_message(tag, body)
            return
        self._stdout += data
        # Python's own start-up hooks can print before the worker has set its stdout aside.
        for line in self._stdout.split(b"\n")[:-1]:
            if line.startswith((b'{"ready"', b'{"status"')):
                self._first_line.set_result(bytes(line))

    def process_exited(self) -> None:
        self._kill_group()  # Its children would hold the pipes open.

    def connection_lost(self, exc: Exception | None) -> None:
        assert self._process
        status = self._process.get_returncode() or 0
        self._ended.set_result(f"was killed by signal {-status}" if status < 0 else f"exited with status {status}")
