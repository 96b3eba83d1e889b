"""Asks transformers, in a process of its own, about the very tokens that the engine saw."""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from benchmarks.parity.engine_runs import Observation
from benchmarks.parity.stages import HEAD_TOKENS
from hybridlm.loading.model_files import ModelFiles
from hybridlm.options import Options

type Reference = Mapping[str, np.ndarray]
"""transformers_worker.py lists the keys."""

_PROBE = "import importlib.util, sys; sys.exit(not all(map(importlib.util.find_spec, sys.argv[1:])))"
_PACKAGES = {"torch": "torch", "transformers": "transformers", "jinja2": "jinja2", "PIL": "pillow"}


def require_torch(python: str) -> None:
    if not shutil.which(python):
        raise ValueError(f"{python} is no program. Give --transformers the path of a Python that has torch.")
    if subprocess.run([python, "-c", _PROBE, *_PACKAGES]).returncode:
        raise ValueError(
            f"The comparison needs torch and transformers, and {python} lacks one of the packages for it. "
            f"Run: {python} -m pip install {' '.join(_PACKAGES.values())}\n"
            "Or install them in another environment, and pass its Python as --transformers PYTHON."
        )


def ask_transformers(
    python: str,
    files: ModelFiles,
    options: Options,
    dtype: str,
    observations: list[Observation],
    stage_ids: list[int],
) -> Reference:
    with tempfile.TemporaryDirectory() as folder:
        scratch, cases = Path(folder), {}
        for case, _, runs in observations:
            if case.image:
                (scratch / "image.png").write_bytes(case.image)
            asked = {name: {"token_ids": run.token_ids, "places": run.places} for name, run in runs.items()}
            cases[case.name] = {"prompt": case.prompt, "has_image": bool(case.image), "runs": asked}
        request = {
            "folder": str(files.folder),
            "trust_remote_code": options.trust_remote_code,
            "processor_options": dict(options.mm_processor_kwargs or {}),
            "dtypes": list(dict.fromkeys(("float32", dtype))),
            "cases": cases,
            "stage_ids": stage_ids,
            "head_tokens": HEAD_TOKENS,
        }
        (scratch / "request.json").write_text(json.dumps(request))
        (scratch / "config.json").write_text(json.dumps(files.settings))  # with hf_overrides applied
        # -P keeps this folder off the path, where its modules could hide a library's.
        worker = [python, "-P", str(Path(__file__).with_name("transformers_worker.py")), folder]
        if status := subprocess.run(worker).returncode:
            raise ValueError(f"transformers ended with status {status}, so nothing was compared. Its error is above.")
        with np.load(scratch / "reply.npz") as reply:
            return dict(reply)
