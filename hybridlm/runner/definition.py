"""How a device program is named, and described for compiling."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from hybridlm.parallel.split import REPLICATED

type TowerStage = Literal["embed_pixels", "embed_patches", "tower_block", "merge_patches"]


class ProgramId(NamedTuple):
    kind: (
        Literal[
            "prefill",
            "decode",
            "sample",
            "score",
            "write_page_table",
            "set_sampler_row",
            "settle",
            "read_slot",
            "write_slot",
            "read_pages",
            "write_pages",
        ]
        | TowerStage
    )
    size: int
    """Tokens for the tower, and for prefill, which may hold decode rows too. Else rows, entries, slots or pages."""


class Definition(NamedTuple):
    function: Callable[..., Any]
    """What each device does with its parts of the arguments."""
    arguments: tuple[Any, ...]
    """Examples, of which only shapes and dtypes count."""
    donated: tuple[int, ...] = (0,)
    splits: Any = REPLICATED
    """Of the arguments. One split may stand for a whole subtree."""
    result_splits: Any = REPLICATED
