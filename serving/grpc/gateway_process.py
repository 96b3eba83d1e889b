"""Runs the SMG gateway as a child of the server. Its flags come as a line of JSON on standard input.

That keeps the API key out of the process list. And the input ends when the server dies, however it does.
"""

import json
import os
import sys
import threading


def main() -> None:
    from smg.launch_router import launch_router, parse_router_args

    arguments = parse_router_args(json.loads(sys.stdin.readline()))
    threading.Thread(target=_exit_with_server, daemon=True).start()
    launch_router(arguments)


def _exit_with_server() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    main()
