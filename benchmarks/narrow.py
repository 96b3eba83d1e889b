"""Times one dense product in each narrow format beside float32, on random weights."""

from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import jax
import numpy as np

from benchmarks import common
from benchmarks.timing import in_turns, seconds
from hybridlm.layers.weight import Weight
from hybridlm.runner.device import find_device
from pallas_kernels import narrow_matmul
from pallas_kernels.narrow_matmul.examples import FORMS, random_like

WIDE = "float32"


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 512])
    parser.add_argument("--shape", type=int, nargs=2, default=[3584, 1024], help="outputs and inputs")
    parser.add_argument("--matrices", type=int, default=24, help="of each format, so that no cache holds them")
    parser.add_argument("--formats", nargs="+", choices=FORMS, default=list(FORMS))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args(argv)
    rng, backend = np.random.default_rng(0), find_device().backend("auto")
    matrices = {name: random_like(FORMS[name](tuple(arguments.shape)), rng) for name in arguments.formats}
    narrow = partial(narrow_matmul.matmul, backend=backend)

    def timer(product: Callable[..., jax.Array], x: np.ndarray, matrix: object) -> Callable[[], float]:
        copies = [jax.tree.map(jax.numpy.array, matrix) for _ in range(arguments.matrices)]
        program = jax.jit(product)
        return partial(seconds, lambda: [program(x, copy).block_until_ready() for copy in copies])

    figures: dict[str, dict[int, float]] = {name: {} for name in (WIDE, *matrices)}
    for rows in arguments.rows:
        x = rng.normal(size=(rows, arguments.shape[1])).astype(np.float32)
        timers = {WIDE: timer(lambda x, weight: weight.matmul(x), x, Weight(next(iter(matrices.values())).widen()))}
        for name, matrix in matrices.items():
            expected = x @ matrix.widen().T
            if np.linalg.norm(narrow(x, matrix) - expected) > 1e-3 * np.linalg.norm(expected):
                raise SystemExit(f"The product in {name} disagrees with that of its widened weights.")
            timers[name] = timer(narrow, x, matrix)
        in_turns(timers, 1)  # compiles
        for name, elapsed in in_turns(timers, arguments.repeats).items():
            figures[name][rows] = 1000 * elapsed / arguments.matrices

    print(f"{arguments.shape} on {common.hardware()}: ms for a product, median of {arguments.repeats}")
    print(f"{'rows':<18}" + "".join(f"{rows:>9}" for rows in arguments.rows))
    for name, times in figures.items():
        print(f"{name:<18}" + "".join(f"{ms:>9.2f}" for ms in times.values()))
    common.write_report(arguments, figures)


if __name__ == "__main__":
    main()
