"""`python -m tests.model_table` prints the table in docs/models.md, from the engine's own planning."""

from pathlib import Path

from hybridlm.layers.batch import PoolSizes
from hybridlm.loading.weights import parameters, size_in_bytes
from hybridlm.options import Options
from hybridlm.parallel.split import allowed_sizes
from hybridlm.runner.device import Device
from hybridlm.runner.sizing import fit_limits, pool_bytes
from tests.engine.support import released_shapes
from tests.released import RELEASED

DOCS_PAGE = Path(__file__).parents[1] / "docs" / "models.md"
H100_BYTES = 80 * 10**9


def fewest_h100s(model, vision, sizes):
    for size in sizes:
        options = Options(model="any", tensor_parallel_size=size, max_model_len=min(32_768, model.config.max_positions))
        try:
            limits = fit_limits(options, model, Device("H100", True, H100_BYTES, H100_BYTES), vision)
        except ValueError:
            continue
        if limits.max_num_seqs >= 16:
            return size
    raise AssertionError("it fits on no number of them")


def row(name):
    model, vision = released_shapes(name, "bfloat16")
    sizes = allowed_sizes(param.split for param in parameters(model).values())
    cells = [
        f"`{name if name in RELEASED else f'Qwen/Qwen3.5-{name}'}`",
        f"{size_in_bytes([model, vision and vision.tower]) / 2**30:.1f}",
        "none" if model.config.stateless else f"{pool_bytes(model, PoolSizes(slots=1)) / 2**20:.1f}",
        f"{pool_bytes(model, PoolSizes(pages=1)) / 2**10:.0f}",
        ", ".join(str(size) for size in sizes if size <= 16),
        str(fewest_h100s(model, vision, sizes)),
    ]
    return f"| {' | '.join(cells)} |"


def table():
    names = list(RELEASED)
    names.insert(names.index("Qwen/Qwen3.5-27B"), "9B")
    header = "| Model | Weights, GiB | Snapshot, MiB | Token, KiB | Parallel sizes up to 16 | H100s |"
    return "\n".join([header, "|---" * 6 + "|", *map(row, ["0.8B", *names])])


if __name__ == "__main__":
    print(table())
