"""The fields of TensorBoard's `Event` message that hold scalars, so that reading them needs only protobuf."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# By message, each field's number and type, as in TensorBoard's event.proto, summary.proto and tensor.proto.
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
}  # fmt: skip


def _event_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="event.proto", syntax="proto3")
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
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Event"))


Event = _event_class()
