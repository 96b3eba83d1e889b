"""What every checkpoint's parameters hold once they are loaded, against what its maker's tool widens. Nothing compiles.

The recording has each quantized matrix times a probe. A wide model whose matrices repeat that product in every column
shows to which parameter and rows it belongs, as loading only cuts, joins and stacks rows.
"""

from functools import cache

import jax
import numpy as np
import pytest

from hybridlm.layers.narrow_weight import NarrowWeight
from hybridlm.loading.draft import find_draft_layer
from hybridlm.loading.formats import narrow_as_configured, narrow_as_stored
from hybridlm.loading.model_files import ModelFiles
from hybridlm.loading.narrowing import steers
from hybridlm.loading.weights import all_parameters, load_weights, read_weights
from hybridlm.models.decoder import Decoder
from hybridlm.runner.device import find_group
from tests.quantized import CHECKPOINTS, probe, probed_matrices, write_checkpoint
from tests.quantized.models import wide_model, write_wide_model


def shapes_only(name, folder):
    files = ModelFiles(folder, None)
    model = Decoder(files.config, "float32")
    return files, model, find_draft_layer(files, model) if CHECKPOINTS[name].model.startswith("qwen3_5") else None


def numbers(model, draft):
    """Of the parameters that are narrow."""
    values = {key: param.get_value() for key, param in all_parameters(model, None, draft).items()}
    return {key: value.values.number for key, value in values.items() if isinstance(value, NarrowWeight)}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: write_checkpoint(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def expected_of(tmp_path_factory):
    @cache
    def expected(name):
        """By parameter: the values of those that the maker left wide, and the others' products with the probe."""
        wide, products = wide_model(CHECKPOINTS[name].model)[1], probed_matrices(name)
        repeated = {key: product[:, None].repeat(wide[key].shape[1], 1) for key, product in products.items()}
        folder = write_wide_model(CHECKPOINTS[name].model, tmp_path_factory.mktemp(name), repeated)
        files, model, draft = shapes_only(name, folder)
        values = {
            key: np.array(whole, np.float32) for key, _, whole in read_weights(model, None, files, "auto", True, draft)
        }
        probed = {key: whole[..., 0] for key, whole in values.items() if whole.ndim > 1 and not np.ptp(whole, -1).any()}
        assert sum(product.size for product in probed.values()) == sum(map(len, products.values()))
        return {key: whole for key, whole in values.items() if key not in probed}, probed

    return expected


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_parameters_stay_narrow_and_widen_to_the_makers_values(folder_of, expected_of, name, devices):
    if devices > jax.local_device_count():
        pytest.skip("needs more GPUs")
    files, model, draft = shapes_only(name, folder_of(name))
    narrow_as_stored(files, model, None, draft, devices, "xla", "auto")
    load_weights(model, None, files, "auto", find_group(devices), draft)

    params, (wide, probed), narrow = all_parameters(model, None, draft), expected_of(name), numbers(model, draft)
    assert narrow.keys() == {key for key in probed if not steers(key)}
    assert set(narrow.values()) == CHECKPOINTS[name].numbers
    for key, values in wide.items():
        np.testing.assert_array_equal(params[key].whole(), values, err_msg=key)
    for key, product in probed.items():
        matrix = params[key].whole()
        np.testing.assert_allclose(matrix @ probe(matrix.shape[-1]), product, atol=2e-6, rtol=0, err_msg=key)


# GPTQModel expects no dense MLP in Qwen3-Next, and leaves it wide without a word.
@pytest.mark.parametrize("name", [name for name in CHECKPOINTS if name != "gptq_int8"])
def test_the_config_alone_tells_which_parameters_are_narrow(folder_of, name):
    """So a model is sized rightly before its download. Some tools do not list the draft layer, which they only copy."""
    files, stored, _ = shapes_only(name, folder_of(name))
    configured = Decoder(files.config, "float32")
    narrow_as_stored(files, stored, None, None, 1, "xla", "auto")
    narrow_as_configured(files, configured, None, None, 1, "xla")
    assert numbers(configured, None) == numbers(stored, None)
