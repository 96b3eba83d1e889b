"""Starts a Ray that keeps to this machine, or joins a cluster, and decides how many engines that holds."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import ray
from ray._private import auto_init_hook
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from hybridlm.engine import summarize

_LOCAL_STORE_BYTES = 1 << 30
"""It holds only the batches under way. Ray's default is 30% of the machine's memory."""
_SECONDS_TO_FREE = 30


class Placement(NamedTuple):
    """The GPUs and CPUs are those that each engine reserves."""

    num_engines: int
    num_gpus: int
    num_cpus: int

    @classmethod
    def on(cls, machines: Sequence[Mapping[str, float]], tensor_parallel_size: int) -> "Placement":
        """`machines` has Ray's resources of each. An engine cannot span two."""
        gpus = [int(machine.get("GPU", 0)) for machine in machines]
        if any(gpus):
            if max(gpus) < tensor_parallel_size:
                raise ValueError(
                    f"tensor_parallel_size={tensor_parallel_size} needs that many GPUs in one machine, "
                    f"and Ray's machines have at most {max(gpus)}."
                )
            return cls(sum(count // tensor_parallel_size for count in gpus), tensor_parallel_size, 0)
        # One engine keeps all of a machine's cores busy, and a second would only hold the weights again.
        cpus = [count for machine in machines if (count := int(machine.get("CPU", 0)))]
        if not cpus:
            raise ValueError("Ray has no machine that offers a GPU or a CPU. Start its workers first.")
        return cls(len(cpus), 0, min(cpus))

    def __str__(self) -> str:
        engines = f"{self.num_engines} engine{'s' * (self.num_engines > 1)}"
        if not self.num_gpus:
            return f"Ray has no GPUs, so it runs one engine on the CPUs of each machine: {engines}."
        return f"Ray runs {engines}, with {self.num_gpus} GPU{'s' * (self.num_gpus > 1)} for each."


def place_engines(tensor_parallel_size: int) -> Placement:
    """On the Ray that this process has joined. Waits for room for one engine. The others start as room comes free."""
    placement = Placement.on([node["Resources"] for node in ray.nodes() if node["Alive"]], tensor_parallel_size)
    resource, count = ("GPU", placement.num_gpus) if placement.num_gpus else ("CPU", placement.num_cpus)
    deadline = time.monotonic() + _SECONDS_TO_FREE  # a job that has just ended takes a moment to give its room back
    while (free := ray.available_resources().get(resource, 0)) < count:
        if time.monotonic() > deadline:
            raise ValueError(
                f"Other jobs hold Ray's {resource}s: an engine needs {count}, and {free:g} are free. "
                "`ray status` shows their use."
            )
        time.sleep(0.2)
    return placement


@contextmanager
def local_ray(**resources: Any) -> Iterator[str]:
    """Yields its address. It listens on loopback, and contacts no other host. Its processes end with this one."""
    with ExitStack() as stack:
        # For its processes. By default Ray's workers get the CPU last, and all but stop beside any busy program.
        stack.enter_context(patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_worker_niceness="0"))
        # With include_dashboard=False and usage statistics off, Ray still starts the dashboard's process, and that
        # still asks three clouds' metadata addresses where it runs. No setting prevents it. Should a later Ray rename
        # the method, `patch` raises and nothing starts.
        stack.enter_context(patch("ray._private.node.Node.start_api_server"))
        stack.enter_context(patch("ray._private.node.Node.start_monitor"))  # the autoscaler, on a fixed port
        settings = {"include_dashboard": False, "object_store_memory": _LOCAL_STORE_BYTES, **resources}
        settings["resources"] = {"TPU": 0}  # if it found one, it would ask Google's metadata address about it
        try:
            context = stack.enter_context(_session("local", **settings))
        except Exception as error:
            hint = " Set RAY_TMPDIR to a folder with a short path." if "AF_UNIX" in str(error) else ""
            raise ValueError(f"Cannot start Ray on this machine.{hint} {summarize(error)}") from None
        yield context.address_info["gcs_address"]


@contextmanager
def joined(address: str) -> Iterator[None]:
    with ExitStack() as stack:
        # One try, of some seconds. Ray's twenty take minutes on a port that is open but not Ray's.
        stack.enter_context(patch.dict(os.environ, {"RAY_gcs_server_port_wait_time_s": "1"}))
        try:
            stack.enter_context(_session(address))
        except Exception as error:
            cause = " ".join(str(error.__cause__ or error).partition(" Last connection error: Traceback")[0].split())
            raise ValueError(
                f"Cannot join Ray at {address}. Run the command on a machine of the cluster, with the same releases of "
                f"Ray and Python as the others. Ray says: {cause}"
            ) from None
        yield


@contextmanager
def _session(address: str, **settings: Any) -> Iterator[Any]:
    # For good. Or a thread of Ray Data that outlives the session would start a new Ray, with all of its defaults.
    auto_init_hook.enable_auto_connect = False
    with (
        patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"),
        # Ray has read these two from the environment when it was imported. With the first, it replaces loopback with
        # the address from which it would reach 8.8.8.8. With the second, under `uv run`, it uploads the working
        # directory and installs the packages again for each worker.
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch("ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
    ):
        on_terminate = signal.getsignal(signal.SIGTERM)
        try:
            context = ray.init(address, logging_level=logging.WARNING, **settings)
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_terminate)  # Ray's handler turns the signal into an exit status of 15
            _spend_false_alarm()
            yield context
        finally:
            ray.shutdown(wait_for_processes=True)


def _spend_false_alarm() -> None:
    """Ray's core prints an error about a process's first actor that can restart and is given an object.

    Ray Data's actors are such, though it keeps their objects alive. Only hiding all of the core's errors would hide
    that one, so this sets it off unseen.
    """

    class Decoy:
        def __init__(self, given: None) -> None: ...

    no_machine = NodeAffinitySchedulingStrategy(ray.NodeID.from_random().hex(), soft=False)  # so it never runs
    decoy, given = ray.remote(Decoy).options(max_restarts=1, scheduling_strategy=no_machine), ray.put(None)
    sys.stderr.flush()
    with open(os.devnull, "wb") as nowhere, open(os.dup(2), "wb") as stderr:
        try:
            os.dup2(nowhere.fileno(), 2)
            decoy.remote(given)
        finally:
            os.dup2(stderr.fileno(), 2)
