"""The asking end of the link: over a worker's pipes, or over ZMQ."""

import asyncio
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import zmq

from ...protocol.errors import StartupError
from ...protocol.link.frames import TAG_BYTES, FrameReader, frame
from ...protocol.link.sockets import Channel, load_keys

OnMessage = Callable[[int, bytes], None]
# Requests have tags from 1.
PING_TAG = 0


class Transport(Protocol):
    """How a coordinator reaches one worker. Replies go to the `OnMessage` that it was made with."""

    @property
    def arguments(self) -> list[str]:
        """What the worker's command line needs for it."""
        ...

    def send(self, tag: int, body: bytes) -> None: ...

    def close(self) -> None: ...


class Pipes:
    """Frames on the worker's stdin and stdout."""

    def __init__(self, on_message: OnMessage, write: Callable[[bytes], None]) -> None:
        self.arguments: list[str] = []
        self._frames: list[bytes] = []
        self._on_message, self._write, self._reader = on_message, write, FrameReader()

    def send(self, tag: int, body: bytes) -> None:
        """What is sent in one turn of the loop is one write."""
        if not self._frames:
            asyncio.get_running_loop().call_soon(self._flush)
        self._frames.append(frame(tag, body))

    def _flush(self) -> None:
        frames, self._frames = self._frames, []
        self._write(b"".join(frames))

    def feed(self, data: bytes) -> None:
        for tag, body in self._reader.feed(data):
            self._on_message(tag, body)

    def close(self) -> None:
        """The pipes close with the process."""


class Dealer:
    """A connection to a `Router`. It reconnects by itself, and sending never waits."""

    def __init__(
        self,
        endpoint: str,
        on_message: OnMessage,
        on_connection: Callable[[bool], None],
        curve_keys: Path | None = None,
    ) -> None:
        self._on_message = on_message
        keys = curve_keys and (load_keys(curve_keys / "server.key")[0], *load_keys(curve_keys / "client.key_secret"))
        dealer = zmq.Context.instance().socket(zmq.DEALER)
        if keys:
            dealer.curve_serverkey, dealer.curve_publickey, dealer.curve_secretkey = keys[0], keys[1], keys[2] or b""
        dealer.hwm = 0
        dealer.ipv6 = "[" in endpoint
        # Replies that came just before a disconnection are read before it is reported.
        soon = asyncio.get_running_loop().call_soon
        self._channel = Channel(dealer, self._receive, lambda _, is_open: soon(on_connection, is_open))
        try:
            dealer.connect(endpoint)
        except zmq.ZMQError:
            self.close()
            raise StartupError(f"{endpoint} is not an endpoint such as tcp://127.0.0.1:5555") from None

    def send(self, tag: int, body: bytes) -> None:
        self._channel.send([tag.to_bytes(TAG_BYTES), body])

    def close(self) -> None:
        self._channel.close()

    def _receive(self, frames: list[bytes], _last: zmq.Frame) -> None:
        if len(frames) == 2:
            self._on_message(int.from_bytes(frames[0]), frames[1])


class PrivateSocket(Dealer):
    """A socket in a folder that only this user can enter.

    The folder goes as soon as the worker is connected, so nobody else can connect and a kill leaves no file.
    """

    def __init__(self, on_message: OnMessage) -> None:
        self._folder = tempfile.mkdtemp(prefix="duoscore-")
        endpoint = f"ipc://{self._folder}/w"
        self.arguments = [f"--bind={endpoint}"]
        super().__init__(endpoint, on_message, lambda _: self._remove_folder())

    def close(self) -> None:
        super().close()
        self._remove_folder()

    def _remove_folder(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
