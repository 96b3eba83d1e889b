"""Parses the text of a compiled XLA module, as far as counting launches and bytes needs."""

import math
import re
from typing import NamedTuple

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"([a-z]+)(\d*)\w*\[([\d,]*)\]")


class Array(NamedTuple):
    shape: tuple[int, ...]
    item_bytes: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Instruction(NamedTuple):
    name: str
    opcode: str
    results: list[Array]
    operands: list[str]
    attributes: str
    number: int | None
    """Of a parameter."""

    def attribute(self, name: str) -> str:
        """Empty if there is none."""
        found = re.search(rf'\b{name}=(?:"([^"]*)"|%?([\w.-]+))', self.attributes)
        return (found[1] or found[2] or "") if found else ""


type Computation = dict[str, Instruction]
"""By name. Each instruction follows its operands, and the last is the root."""


class Module(NamedTuple):
    entry: Computation
    computations: dict[str, Computation]

    def body(self, instruction: Instruction) -> Computation:
        """What a fusion computes. Empty for other instructions."""
        return self.computations.get(instruction.attribute("calls"), {})


def parse(text: str) -> Module:
    computations: dict[str, Computation] = {}
    entry: Computation = {}
    current: Computation = {}
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) \(", line):
            current = computations[header[2]] = entry if header[1] else {}
        elif found := _INSTRUCTION.match(line):
            name, types, opcode, operands, attributes = found.groups()
            results = [
                Array(tuple(map(int, re.findall(r"\d+", sizes))), max(1, int(bits or 8) // 8))
                for _, bits, sizes in _ARRAY.findall(types)
            ]
            number = int(operands) if opcode == "parameter" else None
            current[name] = Instruction(name, opcode, results, re.findall(r"%([\w.-]+)", operands), attributes, number)
    if not entry:
        raise ValueError("The text holds no entry computation.")
    return Module(entry, computations)
