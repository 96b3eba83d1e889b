"""The next decode of every row, as one table, so that a step plans all of them with a few array operations."""

from itertools import compress

import numpy as np

from hybridlm.cache.allocators import Ints
from hybridlm.scheduler.plan import Decode, Decodes
from hybridlm.scheduler.sequence import Seat

_POSITION, _PAGE, _RING_COUNT = map(Decode._fields.index, ("position", "page", "ring_count"))


class DecodingRows:
    """From `start` on, only `advance` changes a seat's position and ring count, here and on the seat alike."""

    def __init__(self, num_rows: int, ring_length: int) -> None:
        self._columns = np.zeros((len(Decode._fields), num_rows), np.int32)
        self._last_positions = np.zeros(num_rows, np.int32)  # 0 in a row that does not decode
        self._ring_length = ring_length

    def start(self, seat: Seat) -> None:
        self._columns[:, seat.row] = Decode(seat.row, seat.position, 0, seat.slot, 0, seat.sequence.rotary_shift)
        self._last_positions[seat.row] = seat.sequence.max_length - 1

    def stop(self, seat: Seat) -> None:
        self._last_positions[seat.row] = 0

    def among(self, running: dict[Seat, int]) -> tuple[list[Seat], Ints]:
        """The seats that have a token left to plan, in order, and their rows."""
        rows = np.fromiter(running.values(), np.intp, len(running))
        decodes = (self._columns[_POSITION] < self._last_positions)[rows]
        return list(compress(running, decodes.tolist())), rows[decodes]

    def advance(self, seats: list[Seat], rows: Ints, pages: Ints) -> Decodes:
        columns = self._columns.take(rows, axis=1)
        columns[_PAGE] = pages
        self._columns[_POSITION][rows] += 1
        for seat, page in zip(seats, pages.tolist(), strict=True):
            seat.pages.append(page)
            seat.position += 1
        if self._ring_length:
            self._columns[_RING_COUNT][rows] = counts = (columns[_RING_COUNT] + 1) % self._ring_length
            for seat, count in zip(seats, counts.tolist(), strict=True):
                seat.ring_count = count
        return Decodes(columns)
