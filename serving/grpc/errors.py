"""How a refusal becomes a gRPC status."""

import grpc

_MAX_DETAILS_BYTES = 2000  # a status travels percent-encoded in metadata, of which clients take 8 KiB


class Refusal(Exception):
    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(details)
        self.code = code
        self.details = details.encode(errors="replace")[:_MAX_DETAILS_BYTES].decode(errors="ignore")


def invalid(details: str) -> Refusal:
    return Refusal(grpc.StatusCode.INVALID_ARGUMENT, details)
