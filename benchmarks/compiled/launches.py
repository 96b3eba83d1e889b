"""The launches of a compiled program: whose they are, the bytes that XLA's own move, and which copy a stored array."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

from benchmarks.compiled import hlo
from benchmarks.compiled.hlo import Array, Computation, Instruction, Module

_NO_LAUNCH = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element")
_IN_PLACE = {"scatter": 2, "dynamic-update-slice": 1}  # the operand that holds the new values
_SELECTING = ("slice", "dynamic-slice", "gather")
_CONTROL_FLOW = ("while", "conditional")


class Launch(NamedTuple):
    name: str
    kind: Literal["kernel", "product", "other"]
    """One of our kernels, one of XLA's matrix products, or anything else of XLA's."""
    layer: str
    """The decoder's named scope, such as "mlp_3". Empty for tables and masks, which follow from no stored array."""
    moved_bytes: int
    """Read and written, for the kind "other". What is read twice counts once."""
    copies: list[tuple[int, ...]]
    """The shapes of the stored arrays that it writes out again, or for a product, that it lays end to end.

    XLA's own product joins them as it reads. Where a card prefers cuBLAS, the joined array is written out first.
    """


def find_launches(text: str, stored: Collection[tuple[int, ...]]) -> list[Launch]:
    """`text` is a compiled module with no loops. `stored` has the shapes of its arguments that must not be copied."""
    module = hlo.parse(text)
    layers = _layers(module, stored)
    return [
        _describe(module, instruction, layers[instruction.name], stored)
        for instruction in module.entry.values()
        if instruction.opcode not in _NO_LAUNCH and not instruction.opcode.endswith("-done")
    ]


def control_flow(text: str) -> list[str]:
    """The loops and branches of a compiled module. The host may have to wait for the device to steer each."""
    steps = (step for computation in hlo.parse(text).computations.values() for step in computation.values())
    return [step.name for step in steps if step.opcode in _CONTROL_FLOW]


def whole_reads(text: str, shapes: Collection[tuple[int, ...]]) -> list[str]:
    """What reads all of a one-byte argument with one of `shapes`, or hands it to a loop, other than our kernels."""
    module, found = hlo.parse(text), []
    for step in module.entry.values():
        if step.opcode == "bitcast" or step.attribute("custom_call_target").endswith("triton"):
            continue
        operands = [module.entry[name] for name in step.operands if name in module.entry]
        sizes = [operand.results[0].size if operand.results else 0 for operand in operands]
        read = _elements_read(body) if (body := module.body(step)) else sizes
        for operand, count, size in zip(operands, read, sizes, strict=True):
            source = _argument_behind(module.entry, operand)
            if source and source.item_bytes == 1 and source.shape in shapes and count == size:
                found.append(step.name)
    return found


def _layers(module: Module, stored: Collection[tuple[int, ...]]) -> dict[str, str]:
    """XLA drops the origin of some instructions that it rewrites. Those go to the first layer that uses them."""
    from_stored: set[str] = set()
    for name, instruction in module.entry.items():
        is_stored = instruction.opcode == "parameter" and instruction.results[0].shape in stored
        if is_stored or not from_stored.isdisjoint(instruction.operands):
            from_stored.add(name)
    layers: dict[str, str] = {}
    first_users: dict[str, str] = {}
    for instruction in reversed(module.entry.values()):
        origins = (step.attribute("op_name") for step in (instruction, *reversed(module.body(instruction).values())))
        scope = re.search(r"/((?:recurrent|attention|mlp)_\d+)/", " ".join(origins))
        layer = layers[instruction.name] = scope[1] if scope else first_users.get(instruction.name, "")
        if layer:
            first_users |= dict.fromkeys(instruction.operands, layer)
    return {name: layer if name in from_stored else "" for name, layer in layers.items()}


def _describe(module: Module, launch: Instruction, layer: str, stored: Collection[tuple[int, ...]]) -> Launch:
    if launch.opcode in (*_CONTROL_FLOW, "call"):
        raise ValueError(f"The launches inside {launch.name} cannot be counted.")
    origin, target, body = launch.attribute("op_name"), launch.attribute("custom_call_target"), module.body(launch)
    if target.endswith("triton"):
        return Launch(origin.split("/")[-2], "kernel", layer, 0, [])
    operands = [module.entry[name] for name in launch.operands]
    if target.startswith("__cublas") or _multiplies(module, body):
        joined = (_argument_behind(module.entry, operands[number]) for number in _concatenated(module, body))
        return Launch(
            launch.name, "product", layer, 0, [each.shape for each in joined if each and each.shape in stored]
        )

    read, written = [operand.results[0].size for operand in operands], launch.results
    if body:
        read, written = _elements_read(body), list(_arrays_written(body))
    moved = sum(count * operand.results[0].item_bytes for count, operand in zip(read, operands, strict=True))
    moved += sum(array.size * array.item_bytes for array in written)
    copies = [
        source.shape
        for count, operand in zip(read, operands, strict=True)
        if (source := _argument_behind(module.entry, operand)) and source.shape in stored
        if count == source.size <= sum(array.size for array in written)
    ]
    return Launch(launch.name, "other", layer, moved, copies)


def _multiplies(module: Module, body: Computation) -> bool:
    """For a single row, XLA turns a product into a sum, which only its origin tells from other sums."""
    return any(
        step.opcode == "dot"
        or (step.opcode == "multiply" and step.attribute("op_name").endswith("dot_general"))
        or _multiplies(module, module.body(step))
        for step in body.values()
    )


def _concatenated(module: Module, body: Computation) -> Iterator[int]:
    """The numbers of a fusion's parameters that it concatenates, in itself or in a fusion within."""
    for step in body.values():
        joined = range(len(step.operands)) if step.opcode == "concatenate" else _concatenated(module, module.body(step))
        for index in joined:
            value = body[step.operands[index]]
            while len(value.operands) == 1:
                value = body[value.operands[0]]
            if value.number is not None:
                yield value.number


def _argument_behind(entry: Computation, value: Instruction) -> Array | None:
    while value.opcode == "bitcast":
        value = entry[value.operands[0]]
    return value.results[0] if value.opcode == "parameter" else None


def _elements_read(body: Computation) -> list[int]:
    """For each parameter of a fusion. Need is passed back from the root, so a slice or a gather reads only its part."""
    steps = list(body.values())
    needed = Counter({steps[-1].name: sum(array.size for array in steps[-1].results)})
    for step in reversed(steps):
        size = sum(array.size for array in step.results)
        needed[step.name] = min(needed[step.name], size)
        for index, name in enumerate(step.operands):
            whole = body[name].results[0].size
            if step.opcode in _IN_PLACE:
                needed[name] += whole if index else 0
            elif step.opcode in _SELECTING and index == 0:
                needed[name] += needed[step.name]
            else:
                needed[name] += -(-whole * needed[step.name] // size)
    parameters = sorted((step.number, step.name) for step in steps if step.number is not None)
    return [needed[name] for _, name in parameters]


def _arrays_written(body: Computation) -> Iterator[Array]:
    root = next(reversed(body.values()))
    for result in [body[name] for name in root.operands] if root.opcode == "tuple" else [root]:
        while result.opcode == "bitcast":
            result = body[result.operands[0]]
        yield from (body[result.operands[_IN_PLACE[result.opcode]]] if result.opcode in _IN_PLACE else result).results
