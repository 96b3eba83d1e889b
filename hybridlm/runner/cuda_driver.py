"""Asks NVIDIA's driver how much of a card is free. JAX knows only what its own allocator holds."""

import ctypes
from contextlib import ExitStack
from typing import Any, NamedTuple


class CardMemory(NamedTuple):
    free: int
    """What no process holds, this one included."""
    total: int


def card_memory(ordinal: int) -> CardMemory:
    """`ordinal` counts the cards that `CUDA_VISIBLE_DEVICES` leaves. Raises OSError if the driver cannot tell.

    It asks within the card's primary context, which is the one that JAX uses. So it costs no memory once JAX has
    started, and before that the answer allows for the context that JAX will make.
    """
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: Any) -> None:
        if status := getattr(driver, name)(*arguments):
            raise OSError(f"{name} ended with CUDA error {status}")

    card, context, free, total = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.pointer(card), ordinal)
    with ExitStack() as undo:
        call("cuDevicePrimaryCtxRetain", ctypes.pointer(context), card)
        undo.callback(call, "cuDevicePrimaryCtxRelease_v2", card)
        call("cuCtxPushCurrent_v2", context)
        undo.callback(call, "cuCtxPopCurrent_v2", ctypes.pointer(ctypes.c_void_p()))
        call("cuMemGetInfo_v2", ctypes.pointer(free), ctypes.pointer(total))
    return CardMemory(free.value, total.value)
