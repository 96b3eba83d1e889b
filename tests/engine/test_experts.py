"""An expert layer's memory, and its benchmark."""

import json

import jax
import pytest

from benchmarks import experts
from hybridlm.layers.experts import ExpertsConfig, RouterConfig
from hybridlm.layers.mlp import MLPConfig

pytestmark = pytest.mark.usefixtures("unoptimized")


@pytest.mark.parametrize(("tokens", "dtype"), [(4, "float32"), (2048, "bfloat16")])
def test_temporaries_do_not_grow_with_the_number_of_experts(tokens, dtype):
    def temporary_bytes(count):
        layer = ExpertsConfig(RouterConfig(count, 8), MLPConfig(512), MLPConfig(512)).build(2048, dtype)
        x = jax.ShapeDtypeStruct((tokens, 2048), "float32")
        return experts.compile_layer(layer, x, "xla").memory_analysis().temp_size_in_bytes

    # The router's scores, one for each token and expert, are all that may grow.
    assert temporary_bytes(512) <= temporary_bytes(32) + 4 * 512 * (2 * tokens + 16)


def test_the_benchmark_at_toy_size(tmp_path):
    sizes = ["--tokens", "5", "--experts", "8", "--active", "2", "--hidden-size", "32", "--width", "16"]
    experts.main([*sizes, "--repeats", "1", "--json", str(tmp_path / "out.json")])
    figures = json.loads((tmp_path / "out.json").read_text())["figures"]
    assert [(row["active"], row["ms"] > 0) for row in figures.values()] == [(2, True), (8, True)]
