"""The tile sizes of the Pallas kernels, which `tiles.json` holds by GPU, dtype and operation.

Sizes are upper bounds: a kernel narrows a tile to fit a smaller head, so every entry serves every shape.
"""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp

SHIPPED_TABLE = Path(__file__).with_name("tiles.json")
DEFAULT_GPU = "default"
DTYPES = ("bfloat16", "float32")
SOURCES = ("compiler", "timed")


class ScanTiles(NamedTuple):
    chunk: int  # tokens
    prepare_key_block: int
    prepare_warps: int
    columns: int  # of the state, in one program of the walk
    key_block: int  # rows of the state in one product
    warps: int
    stages: int  # above 1, the walk fetches later chunks while it computes


class DecodeTiles(NamedTuple):
    columns: int  # of the state; 32 are one 128-byte line of each of its rows
    row_programs: int  # that share the rows of a batch, for each head and block of columns
    warps: int


class AttentionPrefillTiles(NamedTuple):
    query_block: int
    key_block: int
    warps: int
    stages: int


class AttentionDecodeTiles(NamedTuple):
    programs: int  # that a small batch is split into
    key_block: int
    warps: int
    stages: int


class AttentionSharedTiles(NamedTuple):
    programs: int  # that the shared keys are divided among
    query_block: int  # at a head size of 256; smaller heads get as many more, up to 256
    key_block: int
    warps: int
    stages: int


class MatmulTiles(NamedTuple):
    """A program writes [rows, outputs], and sums over `inputs` at a time."""

    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


type Tiles = ScanTiles | DecodeTiles | AttentionPrefillTiles | AttentionDecodeTiles | AttentionSharedTiles | MatmulTiles

MATMUL_TIERS = (16, 32, 64, 128)
"""`grouped_matmul_N` serves groups of up to N / 2 rows on average, and the last tier all larger ones too.

So does `narrow_grouped_matmul_N`.
"""
NARROW_TIERS = (16, 64, 128, 256)
"""`narrow_matmul_N` serves up to N rows, and the last tier all larger products too."""
OPERATIONS: Mapping[str, type[Tiles]] = MappingProxyType(
    {
        "gated_delta_scan": ScanTiles,
        "gated_delta_decode": DecodeTiles,
        "gated_delta_replay": DecodeTiles,
        "ssd_scan": ScanTiles,
        "ssd_decode": DecodeTiles,
        "ssd_replay": DecodeTiles,
        "paged_attention_prefill": AttentionPrefillTiles,
        "paged_attention_decode": AttentionDecodeTiles,
        "paged_attention_shared": AttentionSharedTiles,
        **{f"grouped_matmul_{tier}": MatmulTiles for tier in MATMUL_TIERS},
        **{f"narrow_matmul_{tier}": MatmulTiles for tier in NARROW_TIERS},
        **{f"narrow_grouped_matmul_{tier}": MatmulTiles for tier in MATMUL_TIERS},
    }
)
_BLOCKS, _WARPS = (16, 32, 64, 128), (2, 4, 8, 16)
CHOICES: Mapping[str, tuple[int, ...]] = MappingProxyType(
    {
        "chunk": (32, 64),
        "prepare_key_block": _BLOCKS,
        "prepare_warps": _WARPS,
        "columns": _BLOCKS,
        "key_block": _BLOCKS,
        "query_block": (*_BLOCKS, 256),
        "rows": (*_BLOCKS, 256),
        "outputs": (*_BLOCKS, 256),
        "inputs": (*_BLOCKS, 256),
        "row_programs": (8, 32, 128, 256),
        "programs": (128, 256, 512, 1024, 2048),
        "warps": _WARPS,
        "stages": (1, 2, 3, 4),
    }
)
"""What each field may hold."""


class Entry(NamedTuple):
    gpu: str  # whole words of a device's name, or DEFAULT_GPU
    dtype: str
    operation: str
    source: str  # "timed" on that GPU, or chosen from the report of the "compiler"
    tiles: Tiles

    @property
    def key(self) -> tuple[str, str, str]:
        return self.gpu, self.dtype, self.operation


def choose[T: Tiles](kind: type[T], operation: str, dtype: jax.typing.DTypeLike) -> T:
    """The shipped tiles for the device that is being traced for."""
    assert OPERATIONS[operation] is kind
    return cast(T, find(read_table(SHIPPED_TABLE), target_device_kind(), jnp.dtype(dtype).name, operation).tiles)


def target_device_kind() -> str:
    """The device that Pallas lowers for: that of the current mesh, or else the default one.

    JAX keys its traces by both, so a trace for one GPU is never reused for another.
    """
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.config.jax_default_device
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return str(device.device_kind)


def find(entries: Iterable[Entry], device_kind: str, dtype: str, operation: str) -> Entry:
    """The entry with the longest `gpu` that is part of the device's name, or else the default one."""
    by_gpu = {entry.gpu: entry for entry in entries if (entry.dtype, entry.operation) == (dtype, operation)}
    matches = (gpu for gpu in by_gpu if re.search(rf"(?<!\w){re.escape(gpu)}(?!\w)", device_kind))
    return by_gpu[max(matches, key=len, default=DEFAULT_GPU)]


def read_table(path: Path) -> list[Entry]:
    """Raises ValueError, naming the file and the fault, unless every entry is sound and no default is missing."""
    try:
        rows = json.loads(path.read_text(encoding="utf-8"))
        if not isinstance(rows, list):
            raise ValueError("it is not a list of entries")
        entries = [_parse(row, f"entry {number}") for number, row in enumerate(rows, start=1)]
        keys = [entry.key for entry in entries]
        for key in (*keys, *((DEFAULT_GPU, dtype, operation) for dtype in DTYPES for operation in OPERATIONS)):
            if keys.count(key) != 1:
                raise ValueError(f"it has {keys.count(key)} entries for {', '.join(key)}, expected 1")
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot use the tile table {path}: {error}. Restore it, or install again.") from None
    return entries


def write_table(path: Path, entries: Iterable[Entry]) -> None:
    """One entry to a line. An earlier table is replaced only once this one is whole."""
    lines = (json.dumps(entry._asdict() | {"tiles": entry.tiles._asdict()}) for entry in entries)
    draft = path.with_name(f"{path.name}.partial")
    draft.write_text("[\n" + ",\n".join(lines) + "\n]\n", encoding="utf-8")
    draft.replace(path)


def _parse(row: Any, where: str) -> Entry:
    _check_fields(where, row, Entry._fields)
    if not isinstance(row["gpu"], str) or not row["gpu"].strip():
        raise ValueError(f"{where} has gpu {row['gpu']!r}, expected a name")
    for name, choices in (("dtype", DTYPES), ("operation", tuple(OPERATIONS)), ("source", SOURCES)):
        _check_choice(where, name, row[name], choices)
    kind = OPERATIONS[row["operation"]]
    _check_fields(f"`tiles` of {where}", row["tiles"], kind._fields)
    for name, value in row["tiles"].items():
        _check_choice(where, name, value, CHOICES[name])
    return Entry(**row | {"tiles": kind(**row["tiles"])})


def _check_fields(where: str, value: object, names: tuple[str, ...]) -> None:
    if not isinstance(value, dict) or set(value) != set(names):
        raise ValueError(f"{where} must have exactly the fields {', '.join(names)}")


def _check_choice(where: str, name: str, value: object, choices: tuple[object, ...]) -> None:
    # 4.0 and True equal integers, but are no sizes.
    if value not in choices or type(value) is not type(choices[0]):
        raise ValueError(f"{where} has {name} {value!r}, expected one of {', '.join(map(str, choices))}")
