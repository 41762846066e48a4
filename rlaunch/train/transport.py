"""Requests and answers over ZeroMQ. A message is a MessagePack header and raw bytes; nothing is unpickled.

A peer must show the run's token in the handshake, so that no stranger's bytes ever reach our code. An answer carries
the `serial` of its request.
"""

import hmac
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Generic, TypeVar

import msgspec
import zmq
from msgspec import Struct

from rlaunch.common.errors import RunError
from rlaunch.config.schema import Profile
from rlaunch.envs.base import Episode
from rlaunch.runs.rundir import RunDir
from rlaunch.train.heartbeat import Heart

ASK_AGAIN_SECONDS = 1.0
# TCP alone would take minutes to give a cut link up, and as long again to notice that it is back.
PING_SECONDS, SILENCE_SECONDS = 2, 10
_HEADER_ALLOWANCE = 4 * 1024 * 1024
_NO_PAYLOAD = memoryview(b"")


class Gradient(Struct):
    """A worker asks for weights. With a gradient as its payload, it also reports the rollout behind it."""

    worker: int
    serial: int
    server: str = ""
    version: int = 0
    steps: int = 0
    episodes: list[Episode] = []
    scalars: dict[str, float] = {}
    statistics: list[float] = []  # from `RunningStatistics.measure`
    batch_statistics: list[list[float]] = []


class Weights(Struct):
    serial: int
    server: str
    version: int
    step: int


class Observed(Struct, array_like=True):
    """An actor asks for actions, and reports what its last ones led to.

    The payload is its observations, and then the final observation of each episode that was truncated.
    """

    actor: int
    life: int  # tells a restarted actor from its predecessor
    serial: int
    rewards: list[float]
    ended: list[bool]
    truncated: list[bool]
    episodes: list[Episode]


class Actions(Struct, array_like=True):
    serial: int
    actions: list[Any]  # [batch, *spaces.action_shape]
    step: int


class Report(Struct):
    """What one synchronous worker has played and measured since its last report."""

    steps: int = 0
    episodes: list[Episode] = []
    scalars: dict[str, float] = {}
    wants_new_group: bool = False


Request = TypeVar("Request")
Answer = TypeVar("Answer", Weights, Actions)
Message = tuple[Gradient | Observed, memoryview | None]


def leader_host(run: RunDir, profile: Profile) -> str:
    nodes = run.manifest().nodes
    return nodes[0].address if len(nodes) > 1 else profile.server.host


def server_address(run: RunDir, profile: Profile) -> str:
    return f"{leader_host(run, profile)}:{run.manifest().ports['ps']}"


def _open(context: zmq.Context[Any], kind: int) -> zmq.Socket[bytes]:
    socket = context.socket(kind)
    socket.linger = 0
    socket.heartbeat_ivl, socket.heartbeat_timeout = 1000 * PING_SECONDS, 1000 * SILENCE_SECONDS
    return socket


def _frames(header: msgspec.Struct, payload: memoryview | None) -> list[bytes | memoryview]:
    return [msgspec.msgpack.encode(header), *([] if payload is None else [payload])]


class ServerEnd(Generic[Request]):
    def __init__(self, address: str, token: str, kind: type[Request], payload_bytes: int) -> None:
        self._context, self._token = zmq.Context(), token.encode()
        self._authenticator = self._context.socket(zmq.REP)
        self._authenticator.bind("inproc://zeromq.zap.01")
        self._socket = _open(self._context, zmq.ROUTER)
        self._socket.plain_server = True
        self._socket.zap_domain = b"rlaunch"
        self._socket.maxmsgsize = payload_bytes + _HEADER_ALLOWANCE
        try:
            self._socket.bind(f"tcp://{address}")
        except zmq.ZMQError as error:
            raise RunError(
                f"Cannot listen on {address}: {error}. server.host must be an address of this machine, "
                "and a resume takes a free port."
            ) from None
        self._poller = zmq.Poller()
        self._poller.register(self._authenticator, zmq.POLLIN)
        self._poller.register(self._socket, zmq.POLLIN)
        self._decoder = msgspec.msgpack.Decoder(kind)

    def wake_on(self, descriptor: int) -> None:
        """`receive` also returns while this can be read."""
        self._poller.register(descriptor, zmq.POLLIN)

    def _check_token(self) -> None:
        """Answer ZeroMQ's authentication request (ZAP, RFC 27)."""
        version, request_id, *_, password = self._authenticator.recv_multipart()
        verdict = b"200" if hmac.compare_digest(password, self._token) else b"400"
        self._authenticator.send_multipart([version, request_id, verdict, b"", b"", b""])

    def receive(self, timeout_seconds: float) -> Iterator[tuple[bytes, Request, memoryview]]:
        """The sender, the header and the payload, which may be empty."""
        for socket, _ in self._poller.poll(math.ceil(timeout_seconds * 1000)):
            if socket is self._authenticator:
                self._check_token()
            elif socket is self._socket:
                sender, header = socket.recv(), socket.recv(copy=False)
                payload = socket.recv(copy=False).buffer if header.more else _NO_PAYLOAD
                yield sender, self._decoder.decode(header.buffer), payload

    def send(self, receiver: bytes, header: msgspec.Struct, payload: memoryview | None = None) -> None:
        # Copied, because the next update may change the weights before they have left.
        self._socket.send_multipart([receiver, *_frames(header, payload)])

    def close(self) -> None:
        self._context.destroy(0)


class ClientEnd(Generic[Answer]):
    def __init__(self, address: str, token: str, kind: type[Answer]) -> None:
        self._context = zmq.Context()
        self._socket = _open(self._context, zmq.DEALER)
        self._socket.plain_username, self._socket.plain_password = b"worker", token.encode()
        self._socket.immediate = True  # queue nothing for a server that is down
        self._socket.sndhwm = 8
        self._socket.connect_timeout = 1000 * PING_SECONDS
        self._socket.rcvtimeo = int(1000 * ASK_AGAIN_SECONDS)
        self._socket.connect(f"tcp://{address}")
        self._decoder: msgspec.msgpack.Decoder[Answer] = msgspec.msgpack.Decoder(kind)

    def _ask(self, message: Message) -> tuple[Answer, memoryview] | None:
        try:
            self._socket.send_multipart(_frames(*message), zmq.NOBLOCK)
        except zmq.Again:  # the server is out of reach
            self._socket.poll(int(1000 * ASK_AGAIN_SECONDS), zmq.POLLOUT)
            return None
        with suppress(zmq.Again):
            while True:
                header = self._socket.recv(copy=False)
                payload = self._socket.recv(copy=False).buffer if header.more else _NO_PAYLOAD
                # Late answers to earlier requests are dropped.
                if (answer := self._decoder.decode(header.buffer)).serial == message[0].serial:
                    return answer, payload
        return None

    def exchange(self, message: Message, reminder: Message, heart: Heart | None) -> tuple[Answer, memoryview]:
        """Wait for the answer for as long as it takes: a dead server is its own supervisor's concern."""
        while True:
            answer = self._ask(message)
            if heart:
                heart.beat("waiting")
            if answer:
                return answer
            message = reminder

    def close(self) -> None:
        self._context.destroy()
