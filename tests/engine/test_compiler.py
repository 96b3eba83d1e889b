"""The thread that compiles in the background, on programs of one operation."""

import subprocess
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import pytest

from hybridlm.runner.compiler import Compiler, _short_turns
from hybridlm.runner.definition import ProgramId

ONE, TWO, THREE = (ProgramId("decode", size) for size in (1, 2, 3))


class Squares:
    """Stands in for `Programs`, and calls `on_trace` with each program that is traced."""

    def __init__(self, on_trace=lambda program: None):
        self.on_trace = on_trace

    def define(self, program):
        return lambda x: (self.on_trace(program), x @ x)[1], (np.zeros((program.size,) * 2, np.float32),), ()


def test_a_failure_is_logged_and_raised_and_its_program_is_never_chosen(caplog):
    def fail(program):
        if program == TWO:
            raise MemoryError("no room to tune")

    compiler = Compiler(Squares(fail))
    compiler.compile_in_background([ONE, TWO, THREE])
    with pytest.raises(RuntimeError, match="decode program of size 2 did not compile: no room to tune"):
        compiler.finished.result(60)
    (record,) = caplog.records
    assert record.levelname == "ERROR" and "no room to tune" in caplog.text
    assert compiler.ready_sizes("decode", [1, 2, 3]) == [1, 3]


def test_the_thread_traces_in_short_turns_under_the_settings_that_the_engine_started_with():
    seen, interval = [], sys.getswitchinterval()
    with jax.default_matmul_precision("highest"):
        compiler = Compiler(
            Squares(lambda _: seen.append((jax.default_matmul_precision.value, sys.getswitchinterval())))
        )
    compiler.compile_in_background([ONE])
    compiler.finished.result(60)
    assert seen == [("highest", pytest.approx(0.0002, abs=2e-6))]
    assert sys.getswitchinterval() == pytest.approx(interval, abs=2e-6)


def test_two_threads_that_trace_at_once_restore_the_switch_interval():
    interval, turns = sys.getswitchinterval(), [_short_turns(), _short_turns()]
    for turn in turns:
        turn.__enter__()
    for turn in turns:
        turn.__exit__(None, None, None)
    assert sys.getswitchinterval() == pytest.approx(interval, abs=2e-6)


def test_a_stop_waits_for_nothing_and_nothing_is_compiled_after_it():
    tracing, go_on, traced = threading.Event(), threading.Event(), []
    compiler = Compiler(Squares(lambda program: (traced.append(program), tracing.set(), go_on.wait(60))))
    compiler.compile_in_background([ONE, TWO])
    assert tracing.wait(60)
    compiler.stop()
    assert not compiler.finished.done()
    go_on.set()
    with pytest.raises(RuntimeError, match="shut down before"):
        compiler.finished.result(60)
    assert (traced, compiler.num_compiled) == ([ONE], 0)


EXITS_WHILE_COMPILING = """
import threading, jax
from tests.engine.test_compiler import Compiler, _short_turns, ProgramId, Squares
started, real = threading.Event(), jax.stages.Lowered.compile

def compile_many_times(lowered):
    started.set()
    for size in range(1, 20):
        compiled = real(jax.jit(lambda x: jax.numpy.sort(x) + size).lower(jax.numpy.ones(size)))
    print("compiled", flush=True)
    return compiled

jax.stages.Lowered.compile = compile_many_times
Compiler(Squares()).compile_in_background([ProgramId("decode", size) for size in range(1, 100)])
started.wait()
raise SystemExit(7)
"""


def test_python_exits_cleanly_after_the_one_compilation_in_progress():
    command = [sys.executable, "-c", EXITS_WHILE_COMPILING]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (7, "compiled\n"), result.stderr
