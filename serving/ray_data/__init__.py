"""`hybridlm ask` on Ray Data. Only `AskStage` is public."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from serving.ray_data.stage import AskStage

__all__ = ["AskStage"]


def __getattr__(name: str) -> Any:
    """The stage imports Ray and JAX. `job` must import without the one, and `desk` should without the other."""
    if name != "AskStage":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from serving.ray_data.stage import AskStage

    return AskStage
