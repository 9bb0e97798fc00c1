"""ZMQ sockets on an asyncio loop, and the CURVE keys that guard them."""

import asyncio
import ipaddress
from collections.abc import Callable, Sequence
from pathlib import Path

import zmq
import zmq.auth
from zmq.utils.monitor import parse_monitor_message

from ..errors import StartupError

# The event loop gets a turn after this many messages, or after one of this size.
_MESSAGES_PER_TURN, _BYTES_PER_TURN = 64, 2**16


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def load_keys(file: Path) -> tuple[bytes, bytes | None]:
    """The public key in a certificate, and the secret key if it has one."""
    try:
        return zmq.auth.load_certificate(file)
    except (OSError, ValueError):
        raise StartupError(f"{file} is missing or is no CURVE key; `duoscore keys FOLDER` makes a set") from None


class Channel:
    """A socket that calls back for each message and each change of connection, and never blocks.

    `on_message` gets the frames, and the last one again with the properties of its connection.
    `on_connection(descriptor, is_open)` for a peer's closing comes before any message of the next peer that gets
    the same descriptor. Make it before the socket binds or connects.
    """

    def __init__(
        self,
        socket: zmq.Socket[bytes],
        on_message: Callable[[list[bytes], zmq.Frame], None],
        on_connection: Callable[[int, bool], object],
    ) -> None:
        self._socket, self._on_message, self._on_connection = socket, on_message, on_connection
        self._monitor = socket.get_monitor_socket(zmq.EVENT_ACCEPTED | zmq.EVENT_CONNECTED | zmq.EVENT_DISCONNECTED)
        self._loop = asyncio.get_running_loop()
        self._scheduled = False
        for watched in (socket, self._monitor):
            self._loop.add_reader(watched.fileno(), self._receive)
        self._look_again()

    def send(self, frames: Sequence[bytes], track: bool = False) -> zmq.MessageTracker | None:
        """Raises `zmq.Again` where the message would have to wait. A tracker tells when ZMQ has let go of it."""
        self._look_again()
        return self._socket.send_multipart(frames, zmq.NOBLOCK, copy=not track, track=track)

    def close(self, linger_ms: int = 0) -> None:
        for watched in (self._socket, self._monitor):
            self._loop.remove_reader(watched.fileno())
        self._socket.disable_monitor()
        self._monitor.close(0)
        self._socket.close(linger_ms)

    def _look_again(self) -> None:
        # ZMQ's descriptor signals edges, and any call on the socket can swallow one.
        if not self._scheduled:
            self._scheduled = True
            self._loop.call_soon(self._receive)

    def _receive(self) -> None:
        self._scheduled = False
        if self._socket.closed:
            return
        for _ in range(_MESSAGES_PER_TURN):
            frames = self._socket.recv_multipart(copy=False) if _readable(self._socket) else None
            while _readable(self._monitor):
                event = parse_monitor_message(self._monitor.recv_multipart())
                self._on_connection(int(event["value"]), event["event"] != zmq.EVENT_DISCONNECTED)
            if frames is None:
                return
            self._on_message([frame.bytes for frame in frames], frames[-1])
            if len(frames[-1]) > _BYTES_PER_TURN:
                break
        self._look_again()


def _readable(socket: zmq.Socket[bytes]) -> bool:
    return bool(int(socket.get(zmq.EVENTS)) & int(zmq.POLLIN))
