"""What the two framings share.

A wire starts calls. A call has `result()` if it is unary and is an iterator if it streams; both
kinds have `cancel()`. A call that fails raises Refusal.
"""

from google.protobuf import message_factory

from tensorlease.v1 import tensorlease_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["TensorLeaseService"]


class Refusal(Exception):
    def __init__(self, error):
        self.error = error
        self.reason = pb.Reason.Name(error.reason).removeprefix("REASON_")
        super().__init__(f"{self.reason}: {error.message}")


def request_type(method):
    return message_factory.GetMessageClass(SERVICE.methods_by_name[method].input_type)


def response_type(method):
    return message_factory.GetMessageClass(SERVICE.methods_by_name[method].output_type)
