"""The scalars in a TensorBoard event file, written, or read a piece at a time while it grows."""

import struct
from collections import defaultdict
from functools import cache
from typing import IO, Any, NamedTuple

# A TFRecord is its length and a checksum, then its data and a checksum.
_LENGTH = struct.Struct("<Q")
_HEADER_BYTES, _FOOTER_BYTES = 12, 4
_TENSOR_FORMATS = {1: struct.Struct("<f"), 2: struct.Struct("<d")}
# Up to the end of the first event's time, which tells a file from another of the same name.
HEAD_BYTES = _HEADER_BYTES + 9
PIECE_BYTES = 128 * 1024
MAX_EVENT_BYTES = 16 * 1024 * 1024  # a larger one is a video

Logged = tuple[int, float, float]  # step, wall time, value


class Piece(NamedTuple):
    end: int
    first_time: float | None
    scalars: dict[str, list[Logged]]


def _tensor_scalar(tensor: Any) -> float | None:
    if any(dimension.size != 1 for dimension in tensor.tensor_shape.dim):
        return None
    if numbers := (tensor.float_val or tensor.double_val):
        return numbers[0]
    layout = _TENSOR_FORMATS.get(tensor.dtype)
    return layout.unpack(tensor.tensor_content)[0] if layout and len(tensor.tensor_content) == layout.size else None


def read_piece(file: IO[bytes], offset: int, size: int) -> Piece:
    """The whole events that follow `offset`, in a file of `size` bytes. It ends where it began if there are none."""
    from google.protobuf.message import DecodeError

    from rlaunch.curves.event_message import Event

    file.seek(offset)
    data = file.read(PIECE_BYTES)
    if len(data) >= _HEADER_BYTES:
        first_bytes = _HEADER_BYTES + _LENGTH.unpack_from(data)[0] + _FOOTER_BYTES
        if len(data) < first_bytes <= size - offset:
            if first_bytes > MAX_EVENT_BYTES:
                return Piece(offset + first_bytes, None, {})
            data += file.read(first_bytes - len(data))

    scalars: dict[str, list[Logged]] = defaultdict(list)
    position, available, first_time = 0, len(data), None
    parse, length_at = Event.FromString, _LENGTH.unpack_from
    while (start := position + _HEADER_BYTES) <= available:
        end = start + length_at(data, position)[0]
        if end + _FOOTER_BYTES > available:
            break
        position = end + _FOOTER_BYTES
        try:
            event = parse(data[start:end])
        except DecodeError:
            continue
        if first_time is None:
            first_time = event.wall_time
        for value in event.summary.value[:]:  # a slice is faster to go through than the container
            # PyTorch writes a simple value, and TensorFlow 2 a tensor.
            number = value.simple_value
            if number or value.HasField("simple_value") or (number := _tensor_scalar(value.tensor)) is not None:
                scalars[value.tag].append((event.step, event.wall_time, number))
    return Piece(offset + position, first_time, scalars)


@cache
def _crc_of_byte(byte: int) -> int:
    for _ in range(8):
        byte = (byte >> 1) ^ (0x82F63B78 if byte & 1 else 0)
    return byte


def _checksum(data: bytes) -> bytes:
    """TFRecord's masked CRC-32C."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _crc_of_byte((crc ^ byte) & 0xFF) ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return ((((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def event_record(**fields: Any) -> bytes:
    """An event with these fields, as it stands in a file."""
    from rlaunch.curves.event_message import Event

    data = Event(**fields).SerializeToString()
    length = _LENGTH.pack(len(data))
    return length + _checksum(length) + data + _checksum(data)
