"""Records tests/data/transformers_variants.npz. Run it as `python -m tests.record_transformers_variants`, with torch.

It holds what tests/record_transformers_families.py does, for the models with no recurrent layer and for changed
configs, and the distribution after every token of one prompt.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from tests.families import VARIANTS, WITHOUT_STATE, family_config, write_family
from tests.prompts import recorded_prompts
from tests.record_transformers import logprobs
from tests.record_transformers_families import load, record

SCORED_PROMPT = "tree_4"


def merged(values, changes):
    return values | {
        key: merged(values[key], change) if key in ("text_config", "rope_parameters") else change
        for key, change in changes.items()
    }


def main():
    recorded = {"versions": np.array(f"transformers {transformers.__version__}, torch {torch.__version__}")}
    prompts = recorded_prompts()
    del prompts["repeats"]
    with tempfile.TemporaryDirectory() as temporary:
        for family in (*WITHOUT_STATE, "qwen3_5_moe"):
            model = load(write_family(family, Path(temporary) / family), "float32")
            scored = prompts[SCORED_PROMPT]
            recorded[f"{family}.prompt_logprobs"] = logprobs(model, scored, last=len(scored))[:-1]
            for name, prompt in prompts.items() if family in WITHOUT_STATE else ():
                recorded |= record(f"{family}.{name}", {"float32": model}, prompt, logprobs)
        for variant, (family, overrides) in VARIANTS.items():
            folder = write_family(family, Path(temporary) / variant)
            (folder / "config.json").write_text(json.dumps(merged(family_config(family), overrides)))
            model = load(folder, "float32")
            if variant.endswith("sigmoid"):  # transformers has this gate, but reads the key in later families only
                for module in model.modules():
                    if type(module).__name__.endswith("RMSNormGated"):
                        module.activation = "sigmoid"
            recorded |= record(f"{variant}.long", {"float32": model}, prompts["long"], logprobs)
    np.savez_compressed(Path(__file__).parent / "data" / "transformers_variants.npz", **recorded)


if __name__ == "__main__":
    main()
