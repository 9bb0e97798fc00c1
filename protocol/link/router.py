"""The serving end of the link over ZMQ, for the worker and the coordinator alike.

The last frame of a message is its body. The frames before it are its tag and come back with the reply, so REQ and
DEALER sockets both work. A REQ socket can take only one reply, so a tag that ends as its does, in an empty frame,
gets no partial ones.
"""

import asyncio
import logging
import socket
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import zmq
from zmq.auth.thread import ThreadAuthenticator

from ..errors import DuoscoreError, InvalidRequest, Overloaded, StartupError
from ..replies import ErrorReply, Partial
from ..settings import Limits
from .callers import Caller
from .frames import CANCEL, PING, OnPartial, Pong, refusal
from .sockets import Channel, is_loopback, load_keys

log = logging.getLogger("duoscore")

MAX_TAG_BYTES = 1024
MAX_UNREAD_BYTES = 64 * 2**20
_MOST_KEPT_BYTES = 4 * MAX_UNREAD_BYTES
# ZMQ's own queue counts messages and not bytes, so it is given at most `_QUEUED_BYTES` of larger ones for a client.
_LARGE_BYTES, _QUEUED_BYTES = 2**16, 2**25
_RETRY_S = 0.02
_LINGER_S = 2


@dataclass
class _Outbox:
    """What one client is not reading yet, beyond ZMQ's high-water mark."""

    messages: deque[list[bytes]] = field(default_factory=deque)
    size: int = 0
    ignored: int = 0


class Router:
    """Binds `endpoint`, and answers each line with the result of `submit(line, partial, tag, caller)`."""

    def __init__(
        self,
        endpoint: str,
        submit: Callable[[bytes, OnPartial | None, list[bytes], Caller], asyncio.Future[bytes]],
        pong: Callable[[], Pong],
        limits: Limits,
        curve_keys: Path | None = None,
        insecure: bool = False,
    ) -> None:
        _check_endpoint(endpoint, guarded=bool(curve_keys) or insecure)
        secret = curve_keys and load_keys(curve_keys / "server.key_secret")[1]
        self._submit, self._pong, self._limits = submit, pong, limits
        # By the descriptor of each open connection: its unanswered requests and their tags.
        self._pending: dict[int, dict[asyncio.Future[bytes], list[bytes]]] = {}
        self._outboxes: defaultdict[bytes, _Outbox] = defaultdict(_Outbox)
        # The client, the size and the tracker of each large message that ZMQ may still hold.
        self._queued: list[tuple[bytes, int, zmq.MessageTracker]] = []
        self._flusher: asyncio.Task[None] | None = None
        self._context = zmq.Context()
        self._authenticator = ThreadAuthenticator(self._context) if curve_keys else None
        router = self._context.socket(zmq.ROUTER)
        router.router_mandatory = True
        router.ipv6 = "[" in endpoint
        # ZMQ can refuse a frame only by hanging up, so a line that is merely over the limit is let in and answered.
        router.maxmsgsize = max(4 * limits.max_line_bytes, 64 * 2**20)
        router.rcvhwm = 64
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
        if self._flusher:
            await asyncio.wait([self._flusher], timeout=_LINGER_S)
            self._flusher.cancel()
        if unread := sum(len(outbox.messages) for outbox in self._outboxes.values()):
            log.warning("closing with %d replies that ZMQ clients have not read", unread)
        self._release()
        if self.endpoint.startswith("ipc://"):
            Path(self.endpoint.removeprefix("ipc://")).unlink(missing_ok=True)

    def _release(self) -> None:
        for connection in list(self._pending):
            self._on_connection(connection, False)
        self._channel.close(_LINGER_S * 1000)
        if self._authenticator:
            self._authenticator.stop()
        self._context.term()

    def _on_connection(self, connection: int, is_open: bool) -> None:
        for reply in self._pending.pop(connection, {}):
            reply.cancel()
        if is_open:
            self._pending[connection] = {}

    def _on_message(self, frames: list[bytes], last: zmq.Frame) -> None:
        (*tag, body), connection = frames, int(last.get(zmq.SRCFD))
        if (pending := self._pending.get(connection)) is None:
            return  # Its sender has left.
        if body == CANCEL:
            for reply in [reply for reply, other in pending.items() if other == tag]:
                reply.cancel()
        elif self._is_deaf(tag[0]):
            outbox = self._outboxes[tag[0]]
            if not outbox.ignored:
                log.warning("a ZMQ client has stopped reading; its further requests are ignored until it reads")
            outbox.ignored += 1
        elif _size(tag) > MAX_TAG_BYTES:
            self._refuse(tag, InvalidRequest("a request is one frame, the last; those before it are a short tag"))
        elif body == PING:
            self._send([*tag, self._pong().line()])
        else:
            key = last.get("User-Id") if self._authenticator else 0
            address = last.get("Peer-Address") if self.endpoint.startswith("tcp") else None
            self._accept(tag, body, connection, (key, address, tag[0]))

    def _accept(self, tag: list[bytes], body: bytes, connection: int, caller: Caller) -> None:
        pending = self._pending[connection]

        def pass_on(partial: bytes) -> None:
            if reply.done():
                return
            if not self._is_deaf(tag[0]):
                return self._send([*tag, partial])
            # One request can make any number of these, so ignoring further requests would not bound them.
            reply.cancel()
            error = Overloaded(f"the generation was ended while {MAX_UNREAD_BYTES} bytes of replies were unread")
            self._refuse(tag, error, Partial.model_validate_json(partial).id)

        def answer(_: object) -> None:
            del pending[reply]
            if reply.cancelled() or self._pending.get(connection) is not pending:
                return
            line = reply.result()
            # A short request can have a long reply, and those in flight were accepted while the client still read.
            if len(line) > _LARGE_BYTES and self._is_deaf(tag[0], _MOST_KEPT_BYTES):
                error = Overloaded(f"its reply was dropped while {_MOST_KEPT_BYTES} bytes of replies were unread")
                line = refusal(error, body, self._limits)
            self._send([*tag, line])

        reply = self._submit(body, pass_on if tag[-1] else None, tag, caller)
        pending[reply] = tag
        reply.add_done_callback(answer)

    def _is_deaf(self, client: bytes, unread: int | None = None) -> bool:
        return client in self._outboxes and self._outboxes[client].size > (unread or MAX_UNREAD_BYTES)

    def _refuse(self, tag: list[bytes], error: DuoscoreError, id: object = None) -> None:
        self._send([*tag, ErrorReply.of(error, id).line()])

    def _send(self, message: list[bytes]) -> None:
        if message[0] in self._outboxes or not self._try_to_send(message):
            outbox = self._outboxes[message[0]]
            outbox.messages.append(message)
            outbox.size += _size(message)
            if not self._flusher or self._flusher.done():
                self._flusher = asyncio.create_task(self._flush())

    def _try_to_send(self, message: list[bytes]) -> bool:
        """False if the client's queue is full."""
        if is_large := len(message[-1]) > _LARGE_BYTES:
            self._queued = [each for each in self._queued if not each[2].done]
            if sum(size for client, size, _ in self._queued if client == message[0]) > _QUEUED_BYTES:
                return False
        try:
            if tracker := self._channel.send(message, track=is_large):
                self._queued.append((message[0], len(message[-1]), tracker))
        except zmq.Again:
            return False
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
        return True

    async def _flush(self) -> None:
        # A ROUTER does not say which of its peers has room again.
        while self._outboxes:
            await asyncio.sleep(_RETRY_S)
            for client, outbox in list(self._outboxes.items()):
                while outbox.messages and self._try_to_send(outbox.messages[0]):
                    outbox.size -= _size(outbox.messages.popleft())
                if not outbox.messages:
                    del self._outboxes[client]
                    if outbox.ignored:
                        cause = f"{MAX_UNREAD_BYTES} bytes of replies were unread"
                        self._refuse([client], Overloaded(f"{outbox.ignored} requests were ignored while {cause}"))


def _size(frames: list[bytes]) -> int:
    """About the memory that frames take, which for an empty one is not nothing."""
    return sum(len(frame) + 64 for frame in frames)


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
