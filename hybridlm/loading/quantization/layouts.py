"""Checks the tensors of a quantized matrix against its scheme, and repacks them as a `NarrowMatrix`.

Every maker puts the first code of a word in its lowest bits, and stores integers in words with half their range added.
So the bytes of a row's words are the codes as `NarrowMatrix` has them, but for each code's highest bit.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from hybridlm.loading.narrow_format import NarrowFormat, order_key
from hybridlm.loading.quantization.scheme import Scheme
from hybridlm.loading.safetensors_headers import FLOATS, FP8, Stored, StoredTensors
from hybridlm.loading.storage import NarrowReading
from pallas_kernels.narrow_matmul import NarrowMatrix
from pallas_kernels.narrow_matmul.matrix import paired

_SCALE_SUFFIXES = ("_scale", "_scale_inv", "_weight_scale")
_DAMAGED = "Download the model again, or use another release of it."

type _Read = Callable[[], np.ndarray]


class _Parts(NamedTuple):
    """Each reads an array in the form that `NarrowMatrix` has."""

    codes: _Read
    scales: _Read
    zero_points: _Read | None = None
    row_scales: _Read | None = None


def code_names(name: str) -> tuple[str, ...]:
    """Where the entries of the matrix `name` may be, narrow or wide."""
    return name, f"{name}_packed", f"{name.removesuffix('.weight')}.qweight"


def find_narrow(tensors: StoredTensors, name: str, shape: tuple[int, ...], scheme: Scheme) -> NarrowReading:
    """`name` and `shape` are those of the wide matrix. Of the values, only an order of the activations is read yet."""
    if scheme.number in ("int4", "fp4") and shape[-1] % 2:
        raise ValueError(f"The tensor {name} has {shape[-1]} inputs, and weights of 4 bits need an even number.")
    module = name.removesuffix(".weight")
    if scheme.gptq_version:
        scales = tensors.checked(f"{module}.scales", FLOATS, (*shape[:-2], _groups(shape, scheme), shape[-2]))
        parts, index_name = _in_gptq_layout(tensors, module, shape, scheme, scales), f"{module}.g_idx"
    else:
        scale_name = tensors.first_of(name + suffix for suffix in (scheme.scale_suffix, *_SCALE_SUFFIXES))
        scales = tensors.checked(
            scale_name, (FP8,) if scheme.number == "fp4" else FLOATS, *_scale_shapes(shape, scheme)
        )
        parts, index_name = _by_rows(tensors, name, shape, scheme, scales), f"{name}_g_idx"
    read_order: Callable[[], np.ndarray | None] = _no_order
    if scheme.group and (scheme.reordered or index_name in tensors):
        index = tensors.checked(index_name, ("I32", "I64"), (*shape[:-2], shape[-1]))
        read_order = partial(_order, index, scheme)
    key = order_key(read_order()) if scheme.reordered else None
    form = NarrowFormat(
        scheme.number, scheme.group, scales.numpy_dtype, scheme.zero_points, parts.row_scales is not None, bool(key)
    )
    return NarrowReading(form, partial(_read, name, form, parts, read_order), key)


def _read(name: str, form: NarrowFormat, parts: _Parts, read_order: Callable[[], np.ndarray | None]) -> NarrowMatrix:
    codes, scales = parts.codes(), parts.scales()
    zero_points, row_scales = (read() if read else None for read in (parts.zero_points, parts.row_scales))
    if zero_points is not None and not form.zero_points:
        if zero_points.any():
            raise ValueError(f"The config calls {name} symmetric, but its zero points are not in the middle.")
        zero_points = None
    if (order := read_order()) is not None:
        codes = _take_columns(codes, order, packed=form.number in ("int4", "fp4"))
    return NarrowMatrix(codes, scales, zero_points, row_scales, order, number=form.number, group=form.group)


def _by_rows(tensors: StoredTensors, name: str, shape: tuple[int, ...], scheme: Scheme, scales: Stored) -> _Parts:
    """The layouts whose codes are [outputs, inputs]: those of FP8, compressed-tensors and ModelOpt."""
    *rows, inputs = shape
    code_name, bits = tensors.first_of((f"{name}_packed", name)), _bits(scheme)
    is_packed = code_name != name
    read_scales = partial(_for_each_row, partial(_scales, scales, scheme), shape, scheme)
    if scheme.number == "fp8":
        return _Parts(tensors.checked(name, (FP8,), shape).read, read_scales)
    if scheme.number == "fp4":
        codes = tensors.checked(code_name, ("U8",), (*rows, inputs // 2))
        names = [f"{name}_global_scale"] if is_packed else [f"{name}_scale_2", f"{name}_weight_scale_2"]
        overall = tensors.checked(tensors.first_of(names), FLOATS, *_one_for_each_matrix(shape))
        return _Parts(codes.read, read_scales, row_scales=partial(_row_scales, overall, shape, divides=is_packed))
    read_zeros = None
    if scheme.zero_points or f"{name}_zero_point" in tensors:
        read_zeros = _zero_point_reader(tensors, f"{name}_zero_point", shape, scheme)
    if is_packed:
        words = tensors.checked(code_name, ("I32",), (*rows, _words(inputs, bits)))
        return _Parts(lambda: _codes(words.read(), inputs, bits), read_scales, read_zeros)
    codes = tensors.checked(name, ("I8",), shape)
    return _Parts(codes.read if bits == 8 else partial(_narrowed_bytes, codes), read_scales, read_zeros)


def _zero_point_reader(tensors: StoredTensors, name: str, shape: tuple[int, ...], scheme: Scheme) -> _Read:
    """compressed-tensors stores them as bytes, or in words that run along the outputs."""
    if tensors.checked(name, ("I8", "I32")).dtype == "I8":
        return partial(_for_each_row, tensors.checked(name, ("I8",), *_scale_shapes(shape, scheme)).read, shape, scheme)
    *stack, outputs, _ = shape
    words = tensors.checked(name, ("I32",), (*stack, _words(outputs, _bits(scheme)), _groups(shape, scheme)))
    return lambda: _integers(words.read().mT, outputs, _bits(scheme)).mT


def _in_gptq_layout(
    tensors: StoredTensors, module: str, shape: tuple[int, ...], scheme: Scheme, scales: Stored
) -> _Parts:
    """Every array has the outputs last. Words of codes run along the inputs, and of zero points along the outputs."""
    (*stack, outputs, inputs), bits = shape, _bits(scheme)
    words = tensors.checked(f"{module}.qweight", ("I32",), (*stack, _words(inputs, bits), outputs))
    zeros = tensors.checked(f"{module}.qzeros", ("I32",), (*stack, _groups(shape, scheme), _words(outputs, bits)))
    return _Parts(
        lambda: _codes(words.read().mT, inputs, bits),
        lambda: _scales(scales, scheme).mT,
        lambda: _gptq_zero_points(zeros.read(), outputs, scheme).mT,
    )


def _gptq_zero_points(words: np.ndarray, outputs: int, scheme: Scheme) -> np.ndarray:
    """Symmetric ones show their version. Qwen3.5's releases name version 1 and store those of version 2."""
    bits = _bits(scheme)
    as_stored = _integers(words, outputs, bits)
    is_version_2 = scheme.gptq_version == 2 if scheme.zero_points else not as_stored.any()
    if is_version_2:
        return as_stored
    # Version 1 subtracts from whole words, so a zero point of 0 borrows from its neighbour.
    return _integers(words + np.int32(0x11111111 if bits == 4 else 0x01010101), outputs, bits)


def _scales(stored: Stored, scheme: Scheme) -> np.ndarray:
    """A scale of tiny weights can underflow to 0, and AutoRound turns integers' range round with a negative one."""
    values = stored.read()
    if stored.dtype == FP8:  # from 0x7F on, the codes are NaN or negative, but for -0
        sound = values.max() < 0x7F or (values[values >= 0x7F] == 0x80).all()
    else:
        numbers = values.astype(np.float32, copy=False)
        sound = np.isfinite(numbers).all() and (scheme.number in ("int4", "int8") or numbers.min() >= 0)
    if not sound:
        raise ValueError(f"The tensor {stored.name} holds a scale that is NaN, infinite or negative. {_DAMAGED}")
    return values


def _bits(scheme: Scheme) -> int:
    return 4 if scheme.number in ("int4", "fp4") else 8


def _words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def _groups(shape: tuple[int, ...], scheme: Scheme) -> int:
    return -(-shape[-1] // (scheme.group or shape[-1]))


def _one_for_each_matrix(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Or one for a whole stack."""
    stack = shape[:-2]
    return list(dict.fromkeys([stack, (*stack, 1), (*stack, 1, 1), (), (1,)]))


def _scale_shapes(shape: tuple[int, ...], scheme: Scheme) -> list[tuple[int, ...]]:
    *stack, outputs, _ = shape
    bands, groups = -(-outputs // scheme.block_rows), _groups(shape, scheme)
    match scheme.scaled_by:
        case "group":
            return [(*stack, outputs, groups)]
        case "block":  # the others are ModelOpt's, which drops every axis of a lone scale
            lone = [()] if (*stack, bands, groups) == (1, 1) else []
            return [(*stack, bands, groups), (*stack, bands, 1, groups, 1), *lone]
    by_tensor = _one_for_each_matrix(shape) if "tensor" in scheme.scaled_by else []
    return by_tensor + ([(*stack, outputs, 1), (*stack, outputs)] if "channel" in scheme.scaled_by else [])


def _for_each_row(read: _Read, shape: tuple[int, ...], scheme: Scheme) -> np.ndarray:
    """From any of `_scale_shapes` to [..., outputs, groups]."""
    (*stack, outputs, _), groups, values = shape, _groups(shape, scheme), read()
    if values.size > 1:
        values = values.reshape(*stack, -1, groups)
        if scheme.block_rows > 1:
            values = values.take(np.arange(outputs) // scheme.block_rows, axis=-2)
    return np.broadcast_to(values.reshape(()) if values.size == 1 else values, (*stack, outputs, groups))


def _row_scales(overall: Stored, shape: tuple[int, ...], *, divides: bool) -> np.ndarray:
    """compressed-tensors divides by NVFP4's scale for the tensor, and ModelOpt multiplies."""
    scheme = Scheme("fp4", "tensor")
    scales = _for_each_row(partial(_scales, overall, scheme), shape, scheme).astype(np.float32)
    if divides and scales.min() < np.finfo(np.float32).tiny:
        raise ValueError(f"The tensor {overall.name} holds a scale of 0, which the weights are divided by. {_DAMAGED}")
    return 1 / scales if divides else scales


def _codes(words: np.ndarray, count: int, bits: int) -> np.ndarray:
    offset = np.ascontiguousarray(words).view(np.uint8)[..., : -(-count * bits // 8)]
    return offset ^ np.uint8(0x88) if bits == 4 else (offset ^ np.uint8(0x80)).view(np.int8)


def _integers(words: np.ndarray, count: int, bits: int) -> np.ndarray:
    """int8, one for each code."""
    codes = _codes(words, count, bits)
    return codes if bits == 8 else (_halves(codes)[..., :count] << 4).view(np.int8) >> 4


def _halves(codes: np.ndarray) -> np.ndarray:
    return np.stack([codes & 15, codes >> 4], axis=-1).reshape(*codes.shape[:-1], -1)


def _narrowed_bytes(stored: Stored) -> np.ndarray:
    """Integers of 4 bits that were stored one to a byte."""
    values = stored.read()
    if values.min() < -8 or values.max() > 7:
        raise ValueError(f"The tensor {stored.name} holds numbers outside the 4 bits that the config gives it.")
    return paired(values.view(np.uint8))


def _no_order() -> None:
    return None


def _order(index: Stored, scheme: Scheme) -> np.ndarray | None:
    """The inputs, sorted by their groups, which `index` gives. None if they are sorted already."""
    groups = index.read()
    in_order = np.arange(groups.shape[-1]) // (scheme.group or 1)
    if (groups == in_order).all() or (groups == -1).all():  # compressed-tensors leaves an unused index at -1
        return None
    if not scheme.reordered:
        raise ValueError(f"The tensor {index.name} reorders the inputs, but the config has no desc_act or actorder.")
    order = np.argsort(groups, axis=-1, kind="stable").astype(np.int32)
    if (np.take_along_axis(groups, order, -1) != in_order).any():
        raise ValueError(f"The tensor {index.name} must put {scheme.group} inputs in each group, as the config says.")
    return order


def _take_columns(codes: np.ndarray, order: np.ndarray, *, packed: bool) -> np.ndarray:
    result = np.empty_like(codes)
    for matrix in np.ndindex(order.shape[:-1]):
        taken = (_halves(codes[matrix]) if packed else codes[matrix]).take(order[matrix], axis=-1)
        result[matrix] = paired(taken) if packed else taken
    return result
