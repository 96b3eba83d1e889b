"""Measures for the check's own process to supervise. They import no JAX, so a process of theirs starts at once.

The folder of the JSON file steers them: `NAME.fault` makes that measure go wrong after its first row.
"""

import os
import subprocess
import sys
import time
from functools import partial

from benchmarks.gpu.parts import FIRST_STAGE, Machine, Part, Stage
from benchmarks.gpu.rows import Row

STAGES = {"start": FIRST_STAGE, "steps": "whole", "sampling": "whole", "scan": "small"}
COMMAND = [sys.executable, "-c", f"from benchmarks.gpu.check import main; main(catalogue='{__name__}')"]


def open_stage(arguments, stage):
    folder = arguments.json.parent
    card = (folder / "card").read_text() if (folder / "card").exists() else "H100"
    parts = {Part(name, "", its_stage): partial(measure, folder, name) for name, its_stage in STAGES.items()}
    return Stage(Machine(card, {"jax": "1"}), parts)


def measure(folder, name):
    with (folder / "log").open("a") as log:
        print(name, os.getpid(), file=log)
    yield Row(f"{name} first", 80, "%", 75, None, "a note", {})
    fault = folder / f"{name}.fault"
    match fault.read_text() if fault.exists() else None:
        case "hang":
            sleeper = subprocess.Popen(["sleep", "600"])
            (folder / "draft").write_text(f"{os.environ['TMPDIR']}\n{os.getpid()}\n{sleeper.pid}")
            (folder / "draft").rename(folder / "hung")
            time.sleep(600)
        case "crash":
            os._exit(3)
        case "raise":
            raise ValueError("wrong")
    yield Row(f"{name} second", 70, "%", 75, None, "a note", {})
