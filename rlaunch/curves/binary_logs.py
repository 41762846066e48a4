"""Readers for TensorBoard's event files and for Weights & Biases' run files. Both need only protobuf."""

import json
import struct
from collections import defaultdict
from contextlib import suppress
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

# By message, the number and type of each field that is read, as in TensorBoard's event.proto, summary.proto and
# tensor.proto, and in wandb's wandb_internal.proto.
_MESSAGES = {
    "Event": {
        "wall_time": (1, "double"), "step": (2, "int64"), "file_version": (3, "string"), "summary": (5, "Summary"),
    },
    "Summary": {"value": (1, "repeated Value")},
    "Value": {"tag": (1, "string"), "simple_value": (2, "oneof float"), "tensor": (8, "Tensor")},
    "Tensor": {
        "dtype": (1, "int32"), "tensor_shape": (2, "Shape"), "tensor_content": (4, "bytes"),
        "float_val": (5, "repeated float"), "double_val": (6, "repeated double"),
    },
    "Shape": {"dim": (2, "repeated Dimension")},
    "Dimension": {"size": (1, "int64")},
    "Record": {"history": (2, "History")},
    "History": {"item": (1, "repeated Item")},
    "Item": {"key": (1, "string"), "nested_key": (2, "repeated string"), "value_json": (16, "string")},
}  # fmt: skip
# A TFRecord is its length and a checksum, then its data and a checksum.
_LENGTH = struct.Struct("<Q")
_HEADER_BYTES, _FOOTER_BYTES = 12, 4
_TENSOR_FORMATS = {1: struct.Struct("<f"), 2: struct.Struct("<d")}
# A wandb file is a LevelDB log after 7 bytes of its own: blocks of chunks, each with a checksum, a length and a type.
_CHUNK = struct.Struct("<IHB")
_BLOCK_BYTES = 32 * 1024
_FULL, _FIRST, _MIDDLE, _LAST = 1, 2, 3, 4

Logged = tuple[int, float, float]  # step, wall time, value


@cache
def _message_class(wanted: str) -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="logs.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, declared) in fields.items():
            label, _, kind = declared.rpartition(" ")
            field = message.field.add(name=field_name, number=number)
            field.label = field.LABEL_REPEATED if label == "repeated" else field.LABEL_OPTIONAL
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = field.Type.Value(f"TYPE_{kind.upper()}")
            if label == "oneof":  # which tells a value of 0 from none
                field.oneof_index = 0
                message.oneof_decl.add(name="value")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(wanted))


def _tensor_scalar(tensor: Any) -> float | None:
    if any(dimension.size != 1 for dimension in tensor.tensor_shape.dim):
        return None
    if numbers := (tensor.float_val or tensor.double_val):
        return numbers[0]
    layout = _TENSOR_FORMATS.get(tensor.dtype)
    return layout.unpack(tensor.tensor_content)[0] if layout and len(tensor.tensor_content) == layout.size else None


def event_bytes(data: bytes) -> int:
    """The size of the event that `data` starts with."""
    return _HEADER_BYTES + _LENGTH.unpack_from(data)[0] + _FOOTER_BYTES


def read_events(data: bytes) -> tuple[int, float | None, dict[str, list[Logged]]]:
    """How many bytes the whole events take, the time of the first, and their scalars by tag."""
    scalars: dict[str, list[Logged]] = defaultdict(list)
    position, available, first_time = 0, len(data), None
    parse, length_at = _message_class("Event").FromString, _LENGTH.unpack_from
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
    return position, first_time, scalars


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
    data = _message_class("Event")(**fields).SerializeToString()
    length = _LENGTH.pack(len(data))
    return length + _checksum(length) + data + _checksum(data)


def read_wandb(data: bytes, offset: int) -> tuple[int, list[dict[str, Any]]]:
    """How many bytes the whole records take in `data`, which is at `offset` in its file, and the rows of history."""
    rows, record, taken = list[dict[str, Any]](), b"", 0
    position = 0 if offset else _CHUNK.size
    while True:
        if (room := _BLOCK_BYTES - (offset + position) % _BLOCK_BYTES) < _CHUNK.size:
            position += room
        if position + _CHUNK.size > len(data):
            return taken, rows
        _, length, kind = _CHUNK.unpack_from(data, position)
        start, position = position + _CHUNK.size, position + _CHUNK.size + length
        if position > len(data):
            return taken, rows
        record = (b"" if kind in (_FULL, _FIRST) else record) + data[start:position]
        if kind not in (_FIRST, _MIDDLE):
            taken = position
            with suppress(DecodeError, ValueError):
                if items := _message_class("Record").FromString(record).history.item:
                    rows.append({one.key or "/".join(one.nested_key): json.loads(one.value_json) for one in items})
            record = b""
