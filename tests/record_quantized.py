"""Records tests/data/quantized. Run it as `python -m tests.record_quantized NAME...`, with torch and the makers' tools.

For each named checkpoint of tests/quantized, the maker's tool quantizes a tiny model and widens it again. The recording
holds each widened matrix times a probe, and transformers' outputs in float32 on those matrices, whose activations are
not quantized. docs/development.md lists the packages.
"""

import importlib
import json
import shutil
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from tests import quantized
from tests import record_transformers_drafts as drafts
from tests import record_transformers_families as families
from tests.prompts import tokens
from tests.quantized.makers import read_tensors
from tests.quantized.models import write_wide_model
from tests.record_transformers import NEW_TOKENS, logprobs

PACKAGES = ("torch", "transformers", "compressed-tensors", "gptqmodel", "nvidia-modelopt")
CONFIG_FILES = ("config.json", "hf_quant_config.json", "quantize_config.json")
PROMPT_LENGTH = 70
LARGEST_ROUNDING_ERROR = 0.3


def same(tensor, other):
    return other is not None and tensor.dtype == other.dtype and torch.equal(tensor.float(), other.float())


def record_matrices(widened, wide):
    for name, matrix in widened.items():
        assert matrix.dtype == torch.float32, name
        assert 0 < (matrix - wide[name]).norm() / wide[name].float().norm() < LARGEST_ROUNDING_ERROR, name
    probed = [matrix.numpy() @ quantized.probe(matrix.shape[1]) for matrix in widened.values()]
    rows = [len(product) for product in probed]
    return {"matrices": list(widened), "rows": rows, "probed": np.concatenate(probed, dtype=np.float32)}


def record_outputs(folder, *, draft):
    """For the first prompt on which float32 rounding cannot change a token, a draft or an expert."""
    model, layer = drafts.load_both(folder) if draft else (families.load(folder, "float32"), None)
    margins = families.watch_routers(torch.nn.ModuleList([model, layer]))
    for seed in range(20):
        margins.clear()
        prompt, answer = tokens(PROMPT_LENGTH, seed), []
        for _ in range(NEW_TOKENS):
            answer.append(int(logprobs(model, prompt + answer, 1).argmax()))
        scores = logprobs(model, prompt + answer[:-1], NEW_TOKENS)
        recorded = {"prompt": prompt, "answer.tokens": answer, "answer.float32": scores}
        if draft:
            logits, outputs = drafts.chain(model, layer, prompt + answer[:1], 0)
            recorded["draft_outputs"], scores = outputs.numpy(), np.concatenate([scores, logits])
        clear = families.margin(torch.from_numpy(scores), 1) > families.GREEDY_MARGIN
        if clear and min(margins, default=1) > families.ROUTING_MARGIN:
            return recorded
    raise AssertionError("every prompt comes near a tie")


@torch.no_grad()
def record(name, scratch):
    checkpoint, folder = quantized.CHECKPOINTS[name], quantized.DATA / name
    maker = importlib.import_module(f"tests.quantized.makers.{checkpoint.maker}")
    source, target = write_wide_model(checkpoint.model, scratch / "wide"), scratch / "quantized"
    maker.write(source, target, **checkpoint.recipe)
    wide, written, widened = read_tensors(source), read_tensors(target), maker.widen(target)
    changed = {key: tensor for key, tensor in written.items() if not same(tensor, wide.get(key))}
    for key in (changed.keys() & wide.keys()) - widened.keys():
        assert torch.equal(changed[key].float(), wide[key].float()), f"{key} may only change its dtype"

    replaced = {key: matrix.contiguous().numpy() for key, matrix in widened.items()}
    reference = write_wide_model(checkpoint.model, scratch / "widened", replaced)
    recorded = record_matrices(widened, wide) | record_outputs(reference, draft="mtp" in " ".join(widened))

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    save_file(changed, folder / quantized.CHANGED, metadata={"format": "pt"})
    for file in (target / file for file in CONFIG_FILES):
        if file.exists():
            (folder / file.name).write_text(json.dumps(json.loads(file.read_text())) + "\n")
    versions = ", ".join(f"{package} {version(package)}" for package in PACKAGES)
    np.savez_compressed(folder / quantized.RECORDING, versions=versions, **recorded)

    rebuilt = read_tensors(quantized.write_checkpoint(name, scratch / "rebuilt"))
    assert rebuilt.keys() == written.keys(), rebuilt.keys() ^ written.keys()
    assert all(same(tensor, rebuilt[key]) for key, tensor in written.items())


def main():
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            record(name, Path(scratch))


if __name__ == "__main__":
    main()
