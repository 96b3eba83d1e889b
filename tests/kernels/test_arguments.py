"""Shapes and dtypes that the kernels cannot take are refused by name while tracing."""

from functools import partial

import jax
import pytest
from jax import ShapeDtypeStruct

from tests.kernels.shapes import Shape, operations

SHAPE = Shape(2, 4, 32, 64, 6, 2, 32)


def trace(name, backend, shape=SHAPE, dtype="float32", replace=None):
    function, args, _ = operations(shape, dtype)[name]
    args = [(replace or {}).get(index, arg) for index, arg in enumerate(args)]
    return jax.eval_shape(partial(function, backend=backend), *args)


@pytest.mark.parametrize(
    ("names", "change", "message"),
    [
        (("scan", "delta_decode"), {"delta_key_size": 96}, "key head size is 96"),
        (("scan", "delta_decode"), {"delta_value_size": 16}, "value head size is 16"),
        (("scan", "delta_decode"), {"delta_value_heads": 3}, "3 value heads .* 2 key heads"),
        (("scan", "delta_decode"), {"rule": "ssd", "delta_key_size": 80}, "state size is 80"),
        (("scan", "delta_decode"), {"rule": "ssd", "delta_value_size": 72}, "head size is 72"),
        (("scan", "delta_decode"), {"rule": "ssd", "delta_value_size": 272}, "head size is 272"),
        (("scan", "delta_decode"), {"rule": "ssd", "delta_value_heads": 3}, "3 heads .* 2 groups"),
        (("prefill", "attention_decode"), {"head_size": 512}, "attention head size is 512"),
        (("prefill", "attention_decode"), {"key_heads": 4}, "6 query heads .* 4 key heads"),
    ],
)
def test_unsupported_heads(names, change, message, backend):
    for name in names:
        with pytest.raises(ValueError, match=message):
            trace(name, backend, SHAPE._replace(**change))


@pytest.mark.parametrize("name", operations(SHAPE, "float32"))
def test_unknown_backend_or_dtype(name):
    with pytest.raises(ValueError, match="Unknown backend 'cuda'"):
        trace(name, "cuda")
    with pytest.raises(ValueError, match="q has dtype float16"):
        trace(name, "xla", dtype="float16")


@pytest.mark.parametrize(
    ("name", "index", "array", "message"),
    [
        ("scan", 5, ShapeDtypeStruct((9, 4, 64, 32), "float32"), r"pool has shape .* expected \[any, 4, 32, 64\]"),
        ("scan", 5, ShapeDtypeStruct((9, 4, 32, 64), "bfloat16"), "pool has dtype bfloat16"),
        ("delta_decode", 7, ShapeDtypeStruct((3,), "int32"), "write_slots has shape"),
        ("prefill", 2, ShapeDtypeStruct((9, 2, 32), "float32"), "values has shape"),
        ("attention_decode", 5, ShapeDtypeStruct((3,), "int32"), "lengths has shape"),
    ],
)
def test_arrays_that_do_not_match(name, index, array, message):
    with pytest.raises(ValueError, match=message):
        trace(name, "xla", replace={index: array})


@pytest.mark.parametrize(("index", "name"), list(enumerate(["c", "b", "x", "log_gate", "dt"])))
def test_ssd_names_its_own_operands(index, name):
    with pytest.raises(ValueError, match=f"^{name} has shape"):
        trace("scan", "xla", SHAPE._replace(rule="ssd"), replace={index: ShapeDtypeStruct((3,), "float32")})
