"""ZMQ sockets on an asyncio loop, and the CURVE keys that guard them."""

import asyncio
import ipaddress
from collections.abc import Callable, Sequence
from pathlib import Path

import zmq
import zmq.auth
from zmq.utils.monitor import parse_monitor_message

from ..errors import StartupError
from .frames import TAG_BYTES, OnMessage

# The event loop gets a turn after this many messages, or after one of this size.
_MESSAGES_PER_TURN, _BYTES_PER_TURN = 64, 2**16
# Arithmetic on pyzmq's enums takes longer than the calls that they are for.
_LAST, _NOT_LAST, _POLLIN = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE), int(zmq.POLLIN)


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
        self._loop.add_reader(socket.fileno(), self._receive)
        self._loop.add_reader(self._monitor.fileno(), self._receive, True)
        self._loop.call_soon(self._receive, True)

    def send(self, frames: Sequence[bytes], track: bool = False) -> zmq.MessageTracker | None:
        """A tracker tells when ZMQ has let go of the message."""
        self._look_again()
        for frame in frames[:-1]:
            self._socket.send(frame, _NOT_LAST)
        return self._socket.send(zmq.Frame(frames[-1], track=True, copy=False) if track else frames[-1], _LAST)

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

    def _receive(self, has_event: bool = False) -> None:
        self._scheduled = False
        if self._socket.closed:
            return
        for _ in range(_MESSAGES_PER_TURN):
            frames = [self._socket.recv(copy=False)] if _readable(self._socket) else []
            while frames and frames[-1].more:
                frames.append(self._socket.recv(copy=False))
            while (frames or has_event) and _readable(self._monitor):
                event = parse_monitor_message(self._monitor.recv_multipart())
                self._on_connection(int(event["value"]), event["event"] != zmq.EVENT_DISCONNECTED)
            if not frames:
                return
            self._on_message([frame.bytes for frame in frames], frames[-1])
            if len(frames[-1]) > _BYTES_PER_TURN:
                break
        self._look_again()


def _readable(socket: zmq.Socket[bytes]) -> bool:
    return bool(int(socket.get(zmq.EVENTS)) & _POLLIN)


class Dealer:
    """A connection that carries a numbered tag with each body. It reconnects by itself, and sending never waits."""

    def __init__(
        self,
        endpoint: str,
        on_message: OnMessage,
        on_connection: Callable[[bool], object],
        curve_keys: Path | None = None,
        bind: bool = False,
    ) -> None:
        def receive(frames: list[bytes], _last: zmq.Frame) -> None:
            if len(frames) == 2:
                on_message(int.from_bytes(frames[0]), frames[1])

        keys = curve_keys and (load_keys(curve_keys / "server.key")[0], *load_keys(curve_keys / "client.key_secret"))
        dealer = zmq.Context.instance().socket(zmq.DEALER)
        if keys:
            dealer.curve_serverkey, dealer.curve_publickey, dealer.curve_secretkey = keys[0], keys[1], keys[2] or b""
        dealer.hwm, dealer.ipv6 = 0, "[" in endpoint
        # Replies that came just before a disconnection are read before it is reported.
        soon = asyncio.get_running_loop().call_soon
        self._channel = Channel(dealer, receive, lambda _, is_open: soon(on_connection, is_open))
        try:
            (dealer.bind if bind else dealer.connect)(endpoint)
        except zmq.ZMQError:
            self.close()
            raise StartupError(f"{endpoint} is not an endpoint such as tcp://127.0.0.1:5555") from None

    def send(self, tag: int, body: bytes) -> None:
        self._channel.send([tag.to_bytes(TAG_BYTES), body])

    def close(self) -> None:
        self._channel.close()
