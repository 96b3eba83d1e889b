"""Compiles the device's programs: at their first use, all at once, or on a thread while the engine serves."""

import atexit
import logging
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
from tqdm.auto import tqdm

from hybridlm.runner.definition import ProgramId
from hybridlm.runner.device import release_freed_memory
from hybridlm.runner.programs import COMPILER_OPTIONS, Programs

logger = logging.getLogger(__name__)

_TRACING_SETTINGS = (
    "default_matmul_precision",
    "enable_x64",
    "numpy_dtype_promotion",
    "numpy_rank_promotion",
    "threefry_partitionable",
)
"""JAX's context managers that decide what a program computes. A new thread would not inherit them."""
_SWITCH_SECONDS = 0.0002
_QUIET_EXIT_SECONDS = 2


class Compiler:
    """Its thread can outlive an engine by one compilation, so `programs` must hold shapes in place of weights."""

    def __init__(self, programs: Programs) -> None:
        self.finished: Future[None] = Future()
        """Done when nothing is left to compile in the background. It holds the first error, if there was one."""
        self.finished.set_result(None)
        self._programs = programs
        self._settings = {name: getattr(jax, name).value for name in _TRACING_SETTINGS}
        self._compiled: dict[ProgramId, jax.stages.Compiled] = {}
        self._pending: set[ProgramId] = set()  # it only shrinks, and keeps those that have failed
        self._stopping = threading.Event()

    @property
    def num_compiled(self) -> int:
        return len(self._compiled)

    def __getitem__(self, program: ProgramId) -> jax.stages.Compiled:
        if program not in self._compiled:
            self._compiled[program] = self._lower(program).compile()
        return self._compiled[program]

    def is_ready(self, program: ProgramId) -> bool:
        """False while it is left to the background. A step must then use another program."""
        return program not in self._pending

    def ready_sizes(self, kind: Any, sizes: list[int]) -> list[int]:
        return [size for size in sizes if self.is_ready(ProgramId(kind, size))] if self._pending else sizes

    def compile_now(self, programs: Sequence[ProgramId]) -> None:
        """Tracing holds the interpreter lock and compiling does not, so one program compiles while the next traces."""
        executor = ThreadPoolExecutor(max_workers=2)
        try:
            with tqdm(total=len(programs), desc="Compiling", unit="program", leave=False, delay=2) as progress:
                compiling = {program: executor.submit(self._lower(program).compile) for program in programs}
                for program, future in compiling.items():
                    self._compiled[program] = future.result()
                    progress.update()
        finally:
            executor.shutdown(cancel_futures=True)
        release_freed_memory()

    def compile_in_background(self, programs: Sequence[ProgramId]) -> None:
        """In order, and one at a time, which bounds both the autotuner's memory and the wait at exit. Call it once."""
        self._pending.update(programs)
        self.finished = Future()
        self.finished.set_running_or_notify_cancel()  # so that a waiter who gives up does not cancel it for the others
        thread = threading.Thread(target=self._work_through, args=(programs,), name="hybridlm-compiler", daemon=True)
        atexit.register(_end_before_exit, thread, self._stopping)
        thread.start()

    def stop(self) -> None:
        """Returns at once. The thread ends after its present compilation, as XLA cannot be interrupted."""
        self._stopping.set()

    def _work_through(self, programs: Sequence[ProgramId]) -> None:
        failures = []
        for program in programs:
            try:
                self._compile_unless_stopped(program)
            except Exception as error:
                name = f"The {program.kind} program of size {program.size}"
                logger.exception("%s did not compile. Steps go on with a slower program in its place.", name)
                failures.append(RuntimeError(f"{name} did not compile: {error}"))
                failures[-1].__cause__ = error
        release_freed_memory()
        if self._pending:
            failures.append(RuntimeError("The engine was shut down before all its programs were compiled."))
            self.finished.set_exception(failures[0])
        else:
            logger.info("All %d programs are compiled.", self.num_compiled)
            self.finished.set_result(None)

    def _compile_unless_stopped(self, program: ProgramId) -> None:
        if self._stopping.is_set():
            return
        with _short_turns():
            lowered = self._lower(program)
        if not self._stopping.is_set():
            self._compiled[program] = lowered.compile()
            self._pending.remove(program)

    def _lower(self, program: ProgramId) -> jax.stages.Lowered:
        """Under the settings that the engine was started with, whichever thread calls it."""
        with ExitStack() as stack:
            for name, value in self._settings.items():
                stack.enter_context(getattr(jax, name)(value))
            function, arguments, donated = self._programs.define(program)
            return jax.jit(function, donate_argnums=donated, compiler_options=dict(COMPILER_OPTIONS)).lower(*arguments)


@contextmanager
def _short_turns() -> Iterator[None]:
    """A step gives up the interpreter lock many times. By default a thread that traces would keep it for 5 ms each."""
    before = sys.getswitchinterval()
    if before > _SWITCH_SECONDS:  # else it is the user's choice, or another engine's thread will restore it
        sys.setswitchinterval(_SWITCH_SECONDS)
    during = sys.getswitchinterval()
    try:
        yield
    finally:
        if before != during == sys.getswitchinterval():  # else someone has set it since
            sys.setswitchinterval(before)


def _end_before_exit(thread: threading.Thread, stopping: threading.Event) -> None:
    """A compilation that runs on while Python shuts down aborts the process."""
    stopping.set()
    thread.join(_QUIET_EXIT_SECONDS)
    if thread.is_alive():
        logger.warning("Python exits as soon as the program that is being compiled is done.")
        thread.join()
