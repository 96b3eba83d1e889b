"""The process around the server."""

import asyncio
import logging
import os
import sys
from typing import NoReturn

from hybridlm.engine import Options
from serving.grpc.lifecycle import Server
from serving.grpc.settings import Settings


def serve(options: Options, settings: Settings) -> NoReturn:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    for name in ("serving", "hybridlm"):
        logger = logging.getLogger(name)
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
    # A step gives up the interpreter's lock many times. By default each would cost 5 ms while another thread is busy.
    sys.setswitchinterval(0.0005)

    async def run() -> NoReturn:
        status = await Server(options, settings).run()
        # A compilation or a stalled step cannot be interrupted, and would hang or crash the interpreter's own exit.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)

    asyncio.run(run())
