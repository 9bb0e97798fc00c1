"""The serving end of the link over ZMQ, for the worker and the coordinator alike.

The last frame of a message is its body. The frames before it are its tag and come back with the reply, so REQ and
DEALER sockets both work. A REQ socket can take only one reply, so a tag that ends as its does, in an empty frame,
gets no partial ones.
"""

import asyncio
import logging
import socket
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path

import zmq
from zmq.auth.thread import ThreadAuthenticator

from ..errors import InvalidRequest, Overloaded, StartupError
from ..replies import ErrorReply
from ..settings import Limits
from .callers import Caller
from .frames import CANCEL, PING, OnPartial, Pong, refusal
from .sockets import Channel, is_loopback, load_keys

log = logging.getLogger("duoscore")

MAX_TAG_BYTES = 1024
MAX_UNREAD_BYTES = 64 * 2**20
_MOST_KEPT_BYTES = 4 * MAX_UNREAD_BYTES
_LARGE_BYTES = 2**16
_POLL_S = 0.02
_LINGER_S = 2


class _Peer:
    """A client on one connection.

    ZMQ queues its replies, and cannot say how many bytes they take. It sends them in order, so one message in every
    `_LARGE_BYTES` is tracked, and stands for those before it.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel, self.is_open = channel, True
        # The tag of each unanswered request, and how many requests were ignored because it does not read.
        self.pending, self.ignored = dict[asyncio.Future[bytes], list[bytes]](), 0
        # The bytes sent so far, and that count at each tracked message that ZMQ may still hold.
        self._sent = self._last_tracked = 0
        self._tracked = deque[tuple[zmq.MessageTracker, int]]()

    def send(self, *frames: bytes) -> None:
        if self.is_open:
            self._sent += _size(frames)
            if tracker := self._channel.send(frames, track=self._sent - self._last_tracked > _LARGE_BYTES):
                self._tracked.append((tracker, self._sent))
                self._last_tracked = self._sent

    def unread(self) -> int:
        """The bytes behind the message that it may be reading now."""
        while self._tracked and self._tracked[0][0].done:
            self._tracked.popleft()
        return self._sent - self._tracked[0][1] if self._tracked else 0

    async def report_ignored(self, address: bytes) -> None:
        log.warning("a ZMQ client has stopped reading; its further requests are ignored until it reads")
        while self.is_open and self.unread():
            await asyncio.sleep(_POLL_S)
        self.send(address, ErrorReply.of(_overloaded(f"{self.ignored} requests were ignored")).line())
        self.ignored = 0


class Router:
    """Binds `endpoint`, and answers each line with the result of `submit(line, partial, caller)`."""

    def __init__(
        self,
        endpoint: str,
        submit: Callable[[bytes, OnPartial | None, Caller], asyncio.Future[bytes]],
        pong: Callable[[], Pong],
        limits: Limits,
        curve_keys: Path | None = None,
        insecure: bool = False,
    ) -> None:
        _check_endpoint(endpoint, guarded=bool(curve_keys) or insecure)
        secret = curve_keys and load_keys(curve_keys / "server.key_secret")[1]
        self._submit, self._pong, self._limits = submit, pong, limits
        # By the descriptor of each open connection. Late messages of the descriptor's last owner may add a second peer.
        self._peers: dict[int, dict[Caller, _Peer]] = {}
        self._context = zmq.Context()
        self._authenticator = ThreadAuthenticator(self._context) if curve_keys else None
        router = self._context.socket(zmq.ROUTER)
        router.ipv6, router.rcvhwm, router.sndhwm = "[" in endpoint, 64, 0
        # ZMQ can refuse a frame only by hanging up, so a line that is merely over the limit is let in and answered.
        router.maxmsgsize = max(4 * limits.max_line_bytes, 64 * 2**20)
        if self._authenticator:
            self._authenticator.start()
            self._authenticator.configure_curve(location=str(curve_keys))
            router.curve_server, router.curve_secretkey = True, secret or b""
        self._channel = Channel(router, self._on_message, self._on_connection)
        try:
            router.bind(endpoint.replace("tcp://localhost:", "tcp://127.0.0.1:"))
        except zmq.ZMQError as error:
            self._release()
            raise StartupError(f"cannot bind {endpoint}: {error.strerror}") from None
        self.endpoint = router.get_string(zmq.LAST_ENDPOINT)

    async def close(self) -> None:
        """Gives clients a moment to read what they are owed, then unbinds."""
        await asyncio.sleep(0)  # Lets the replies that are already made be sent.
        if unread := sum(peer.unread() for peers in self._peers.values() for peer in peers.values()):
            log.warning("closing in %d s, with %d bytes of replies that ZMQ clients have not read", _LINGER_S, unread)
        self._release()
        if self.endpoint.startswith("ipc://"):
            Path(self.endpoint.removeprefix("ipc://")).unlink(missing_ok=True)

    def _release(self) -> None:
        for connection in list(self._peers):
            self._on_connection(connection, False)
        self._channel.close(_LINGER_S * 1000)
        if self._authenticator:
            self._authenticator.stop()
        self._context.term()

    def _on_connection(self, connection: int, is_open: bool) -> None:
        for peer in self._peers.pop(connection, {}).values():
            peer.is_open = False
            for reply in peer.pending:
                reply.cancel()
        if is_open:
            self._peers[connection] = {}

    def _on_message(self, frames: list[bytes], last: zmq.Frame) -> None:
        if (peers := self._peers.get(int(last.get(zmq.SRCFD)))) is None:
            return  # Its sender has left.
        *tag, body = frames
        key = last.get("User-Id") if self._authenticator else 0
        caller = key, last.get("Peer-Address") if self.endpoint.startswith("tcp") else None, tag[0]
        peer = peers.get(caller) or peers.setdefault(caller, _Peer(self._channel))
        if body == CANCEL:
            for reply in [reply for reply, other in peer.pending.items() if other == tag]:
                reply.cancel()
        elif peer.unread() > MAX_UNREAD_BYTES:
            if not peer.ignored:
                self._reporting = asyncio.create_task(peer.report_ignored(tag[0]))
            peer.ignored += 1
        elif _size(tag) > MAX_TAG_BYTES:
            error = InvalidRequest("a request is one frame, the last; those before it are a short tag")
            peer.send(*tag, ErrorReply.of(error).line())
        elif body == PING:
            peer.send(*tag, self._pong().line())
        else:
            self._accept(peer, caller, tag, body)

    def _accept(self, peer: _Peer, caller: Caller, tag: list[bytes], body: bytes) -> None:
        def pass_on(line: bytes) -> None:
            # One request can make any number of partial replies, so ignoring further requests would not bound them.
            if peer.unread() > MAX_UNREAD_BYTES:
                reply.cancel()
                line = refusal(_overloaded("the generation was ended"), body, self._limits)
            peer.send(*tag, line)

        def answer(_: object) -> None:
            del peer.pending[reply]
            if reply.cancelled():
                return
            # A short request can have a long reply, and those in flight were accepted while the client still read.
            if len(line := reply.result()) > _LARGE_BYTES and peer.unread() > _MOST_KEPT_BYTES:
                line = refusal(_overloaded("its reply was dropped", _MOST_KEPT_BYTES), body, self._limits)
            peer.send(*tag, line)

        reply = self._submit(body, pass_on if tag[-1] else None, caller)
        peer.pending[reply] = tag
        reply.add_done_callback(answer)


def _overloaded(what: str, unread: int = MAX_UNREAD_BYTES) -> Overloaded:
    return Overloaded(f"{what} while {unread} bytes of replies were unread")


def _size(frames: Sequence[bytes]) -> int:
    """About the memory that frames take, which for an empty one is not nothing."""
    return sum(map(len, frames)) + 64 * len(frames)


def _check_endpoint(endpoint: str, guarded: bool) -> None:
    transport, _, address = endpoint.partition("://")
    if transport == "tcp":
        if not guarded and not is_loopback(address.rpartition(":")[0]):
            raise StartupError(f"{endpoint} is not on loopback, so it needs --curve-keys FOLDER (or --insecure)")
    elif transport != "ipc":
        raise StartupError(f"{endpoint} is not an endpoint such as tcp://127.0.0.1:5555 or ipc:///tmp/duoscore")
    elif Path(address).exists():
        # ZMQ would delete whatever is there, be it a file or another service's socket.
        with socket.socket(socket.AF_UNIX) as probe:
            if not Path(address).is_socket() or probe.connect_ex(address) == 0:
                raise StartupError(f"cannot bind {endpoint}: the path is in use")
