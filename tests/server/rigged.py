"""The real command line, with faults that a test switches on by making a file in the folder `sys.argv[1]`."""

import sys
import time
from pathlib import Path

from hybridlm.request_factory import RequestFactory
from hybridlm.runner.runner import Runner
from serving.cli import main


def rig(folder):
    def holding(name, function, applies=lambda *arguments: True):
        def held(*arguments, **keywords):
            while applies(*arguments) and (folder / f"hold {name}").exists():
                (folder / f"held {name}").touch()
                time.sleep(0.005)
            if name == "step" and (folder / "die").exists():
                raise RuntimeError("the device fell off the bus")
            return function(*arguments, **keywords)

        return held

    Runner.__init__ = holding("start", Runner.__init__)
    Runner.dispatch = holding("step", Runner.dispatch)
    RequestFactory.from_prompt = holding(
        "tokenizing", RequestFactory.from_prompt, lambda _, prompt, *rest: "HOLD" in str(prompt)
    )


if __name__ == "__main__":
    rig(Path(sys.argv[1]))
    sys.exit(main(sys.argv[2:]))
