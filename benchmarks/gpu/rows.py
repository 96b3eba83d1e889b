"""A measured figure beside its targets, and how the table prints it."""

from typing import Literal, NamedTuple


class Row(NamedTuple):
    measure: str
    value: float | None  # None if it could not be measured, and `note` then says why
    unit: Literal["x", "%", "ms", "s", " GB/s", ""]
    must_reach: float | None
    aim: float | None
    note: str
    details: dict[str, float]
    lower_is_better: bool = False

    def verdict(self) -> str:
        if self.value is None:
            return "not measured"
        for name, target in (("aim met", self.aim), ("reached", self.must_reach)):
            if target is not None and (self.value < target if self.lower_is_better else self.value >= target):
                return name
        if self.must_reach is None:
            return "" if self.aim is None else "short of aim"
        return "MISSED"


def format_header() -> str:
    return _line("Measure", "Measured", "Must reach", "Aim", "")


def format_row(row: Row, *, judged: bool) -> str:
    """The targets are an H100's at real sizes, so other runs are not `judged`."""

    def cell(number: float | None, prefix: str = "") -> str:
        return "-" if number is None else f"{prefix}{number:.{4 if number >= 1000 else 3}g}{row.unit}"

    targets = (cell(target, "<" if row.lower_is_better else "") for target in (row.must_reach, row.aim))
    verdict = row.verdict() if judged or row.value is None else ""
    return f"{_line(row.measure, cell(row.value), *targets, verdict)}\n    {row.note}"


def _line(measure: str, *cells: str) -> str:
    *figures, verdict = cells
    return f"{measure:<62}{''.join(f'{figure:>12}' for figure in figures)}  {verdict}".rstrip()
