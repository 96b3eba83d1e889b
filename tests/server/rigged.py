"""The real command line, with faults that a test switches on by making a file in the folder `sys.argv[1]`."""

import math
import sys
import time
from pathlib import Path

from hybridlm.engine.factory import RequestFactory
from hybridlm.runner.runner import Runner
from hybridlm.scheduler import Query
from serving.cli import main


def rig(folder):
    def holding(name, function, applies=lambda *arguments, **keywords: True):
        def held(*arguments, **keywords):
            while applies(*arguments, **keywords) and (folder / f"hold {name}").exists():
                (folder / f"held {name}").touch()
                time.sleep(0.005)
            if name == "step" and (folder / "die").exists():
                raise RuntimeError("the device fell off the bus")
            return function(*arguments, **keywords)

        return held

    def answer(query, token, logprob, real=Query.answer):
        real(query, token, math.nan if spoiled.exists() else logprob)

    spoiled = folder / "spoil scores"
    Query.answer = answer
    Runner.__init__ = holding("start", Runner.__init__)
    Runner.dispatch = holding("step", Runner.dispatch)
    RequestFactory.from_prompt = holding(
        "tokenizing", RequestFactory.from_prompt, lambda _, prompt, *rest, **keywords: "HOLD" in str(prompt)
    )
    RequestFactory.decide = holding(
        "tokenizing", RequestFactory.decide, lambda _, messages, *rest, **keywords: "HOLD" in str(messages)
    )


if __name__ == "__main__":
    rig(Path(sys.argv[1]))
    sys.exit(main(sys.argv[2:]))
