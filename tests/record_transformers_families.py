"""Records tests/data/transformers_families.npz. Run it as `python -m tests.record_transformers_families`, with torch.

It holds what tests/record_transformers.py does, for each model of tests/families. It refuses weights on which
float32 rounding could change a token or an expert: change the seed if it does.
"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.image_utils import load_image

from tests import record_transformers_images as images
from tests.families import FAMILIES, family_tensors, write_family, write_vision_moe
from tests.photos import recorded_image_prompts
from tests.prompts import recorded_prompts
from tests.record_transformers import NEW_TOKENS, logprobs
from tests.tiny_model import CONFIG_EOS

ALSO_IN_BFLOAT16 = ("granite", "nemotron_h", "qwen3_5_moe")
IMAGE_PROMPT = "several"
ROUTING_MARGIN = 5e-5
GREEDY_MARGIN = 5e-3


def load(folder, dtype, auto_class=transformers.AutoModelForCausalLM):
    """Without a GPU, transformers multiplies FP8 weights by their scales as it loads them, in `dtype`."""
    # torch's grouped product refuses an expert width that 4 does not divide.
    model, report = auto_class.from_pretrained(
        folder, dtype=dtype, experts_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def assert_holds_every_weight(model, tensors):
    """The loading report is silent about the names that a model class chooses to ignore."""
    held = sum(values.numel() for values in model.parameters())
    held += sum(values.numel() for name, values in model.named_buffers() if name.endswith("correction_bias"))
    assert held == sum(values.size for name, values in tensors.items() if not name.endswith("scale_inv"))


def margin(scores, k):
    """How near the best loser comes to the worst of the k winners."""
    best = scores.topk(k + 1).values
    return (best[..., k - 1] - best[..., k]).min().item()


def routing_margin(router, logits):
    if not hasattr(router, "e_score_correction_bias"):
        return margin(logits, router.top_k)
    scores = (logits.sigmoid() + router.e_score_correction_bias).unflatten(-1, (router.num_group, -1))
    groups = scores.topk(2).values.sum(-1)
    allowed = scores.take_along_dim(groups.topk(router.topk_group).indices[..., None], dim=-2).flatten(-2)
    return min(margin(groups, router.topk_group), margin(allowed, router.top_k))


def watch_routers(model):
    """Returns a list to which every router adds its smallest margin each time it runs."""
    margins = []
    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_hook(lambda router, _, output: margins.append(routing_margin(router, output[0])))
    return margins


def record(name, models, prompt, run):
    output = []
    for _ in range(NEW_TOKENS):
        output.append(int(run(models["float32"], prompt + output, last=1).argmax()))
    vectors = {dtype: run(model, prompt + output[:-1], last=NEW_TOKENS) for dtype, model in models.items()}
    assert margin(torch.from_numpy(vectors["float32"]), 1) > GREEDY_MARGIN, name
    assert CONFIG_EOS not in output, name
    recorded = {f"{name}.{dtype}": values[:, : images.COLUMNS] for dtype, values in vectors.items()}
    return recorded | {f"{name}.tokens": np.array(output)}


def record_family(family, folder):
    write_family(family, folder)
    dtypes = ("float32", "bfloat16") if family in ALSO_IN_BFLOAT16 else ("float32",)
    models = {dtype: load(folder, dtype) for dtype in dtypes}
    assert_holds_every_weight(models["float32"], family_tensors(family))
    margins, recorded = watch_routers(models["float32"]), {}
    for name, prompt in recorded_prompts().items():
        if name != "repeats":
            recorded |= record(f"{family}.{name}", models, prompt, logprobs)
    assert all(value > ROUTING_MARGIN for value in margins), (family, min(margins))
    return recorded


def record_vision_moe(folder):
    model = load(write_vision_moe(folder), "float32", transformers.AutoModelForImageTextToText)
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    token_ids, photos = recorded_image_prompts()[IMAGE_PROMPT]
    pixels = processor([load_image(photo) for photo in photos], return_tensors="pt")
    prompt, margins = images.expanded(token_ids, pixels["image_grid_thw"]), watch_routers(model)
    recorded = record("vision_moe", {"float32": model}, prompt, partial(images.logprobs, pixels=pixels))
    assert min(margins) > ROUTING_MARGIN, min(margins)
    return recorded | {"vision_moe.prompt": np.array(prompt)}


def main():
    recorded = {"versions": np.array(f"transformers {transformers.__version__}, torch {torch.__version__}")}
    with tempfile.TemporaryDirectory() as folder:
        for family in FAMILIES:
            recorded |= record_family(family, Path(folder) / family)
        recorded |= record_vision_moe(Path(folder) / "vision_moe")
    np.savez_compressed(Path(__file__).parent / "data" / "transformers_families.npz", **recorded)


if __name__ == "__main__":
    main()
