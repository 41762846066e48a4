"""Gradients and weights over ZeroMQ. A message is a MessagePack header and raw float32; nothing is unpickled.

A peer must show the run's token in the handshake, so that no stranger's bytes ever reach our code.
"""

import hmac
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec
import torch
import zmq
from torch import Tensor

from rlaunch.basics import RunError

HOST = "127.0.0.1"
_HEADER_ALLOWANCE = 4 * 1024 * 1024


class Request(msgspec.Struct):
    """Asks for weights. With a gradient, it also reports the rollout behind it."""

    worker: int
    serial: int
    server: str = ""
    version: int = 0
    steps: int = 0
    episodes: list[tuple[float, int]] = []
    scalars: dict[str, float] = {}


class Reply(msgspec.Struct):
    serial: int
    server: str
    version: int
    step: int


class Received(NamedTuple):
    address: bytes
    request: Request
    gradient: Tensor | None


def _as_tensor(frame: zmq.Frame) -> Tensor:
    return torch.frombuffer(frame.buffer, dtype=torch.float32)


class ServerEnd:
    def __init__(self, port: int, token: str, gradient_size: int) -> None:
        self._context, self._token = zmq.Context(), token.encode()
        self._context.linger = 0
        self._doorman = self._context.socket(zmq.REP)
        self._doorman.bind("inproc://zeromq.zap.01")
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.plain_server = True
        self._socket.zap_domain = b"rlaunch"
        self._socket.maxmsgsize = 4 * gradient_size + _HEADER_ALLOWANCE
        try:
            self._socket.bind(f"tcp://{HOST}:{port}")
        except zmq.ZMQError as error:
            raise RunError(f"Cannot listen on port {port}: {error}. A resume takes a free one.") from None
        self._poller = zmq.Poller()
        self._poller.register(self._doorman, zmq.POLLIN)
        self._poller.register(self._socket, zmq.POLLIN)
        self._decoder = msgspec.msgpack.Decoder(Request)

    def _check_token(self) -> None:
        """Answer ZeroMQ's authentication request (ZAP, RFC 27)."""
        version, request_id, *_, password = self._doorman.recv_multipart()
        verdict = b"200" if hmac.compare_digest(password, self._token) else b"400"
        self._doorman.send_multipart([version, request_id, verdict, b"", b"", b""])

    def receive(self, timeout_seconds: float) -> Iterator[Received]:
        for socket, _ in self._poller.poll(int(timeout_seconds * 1000)):
            if socket is self._doorman:
                self._check_token()
            else:
                address, header, *payload = socket.recv_multipart(copy=False)
                gradient = _as_tensor(payload[0]) if payload else None
                yield Received(address.bytes, self._decoder.decode(header.buffer), gradient)

    def send(self, address: bytes, reply: Reply, weights: Tensor) -> None:
        # Copied, because the next update may change the weights before they have left.
        self._socket.send_multipart([address, msgspec.msgpack.encode(reply), weights.numpy().data])

    def close(self) -> None:
        self._context.destroy()


class WorkerEnd:
    def __init__(self, port: int, token: str) -> None:
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.linger = 0
        self._socket.plain_username, self._socket.plain_password = b"worker", token.encode()
        self._socket.immediate = True  # queue nothing for a server that is down
        self._socket.sndhwm = 8
        self._socket.connect(f"tcp://{HOST}:{port}")
        self._decoder = msgspec.msgpack.Decoder(Reply)

    def send(self, request: Request, gradient: Tensor | None = None) -> bool:
        """False if the server is out of reach."""
        payload = [] if gradient is None else [gradient.cpu().numpy().data]
        with suppress(zmq.Again):
            self._socket.send_multipart([msgspec.msgpack.encode(request), *payload], zmq.NOBLOCK)
            return True
        return False

    def receive(self, serial: int, timeout_seconds: float) -> tuple[Reply, Tensor] | None:
        """The answer to request `serial`. Late answers to earlier ones are dropped."""
        while self._socket.poll(int(timeout_seconds * 1000)):
            header, weights = self._socket.recv_multipart(copy=False)
            reply = self._decoder.decode(header.buffer)
            if reply.serial == serial:
                return reply, _as_tensor(weights)
        return None

    def close(self) -> None:
        self._context.destroy()
