"""Writes and compiles a grammar in a child process first, to learn whether that ends in time.

llguidance cannot be interrupted, and its own limits miss some of its work, so only a process can be stopped. The child
is a fresh interpreter: a fork would copy JAX's locks, and multiprocessing would import the user's main script.
The child imports this module, so neither it nor the modules that it imports may import the engine or JAX.
"""

import json
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import NamedTuple

import psutil

from hybridlm.engine.constraints.regex_guards import check_optional_runs
from hybridlm.engine.constraints.schema_guards import guard

MAX_COMPILE_SECONDS = 1.0
"""Of processor time, so that a busy machine refuses no more than an idle one."""
_POLL_SECONDS = 0.01
_MAX_IDLE_CHILDREN = 2
# The two packages above this one would import JAX, which takes seconds, so the child has empty ones in their place.
_CHILD_PROGRAM = """
import sys, types
seconds, folder, *sys.path[:] = sys.argv[1:]
for name, path in ("hybridlm", folder), ("hybridlm.engine", folder + "/engine"):
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [path]
from hybridlm.engine.constraints.grammar_trial import run_trials
run_trials(float(seconds))
"""
# Forced text would have to come as the tokenizer writes it, which may be normalized, or a special token.
_NO_FORCING = '%llguidance {"no_forcing": true}'


class Form(NamedTuple):
    """With none of the three, any JSON object."""

    schema: str | None
    regex: str | None
    choices: Sequence[str]

    @property
    def name(self) -> str:
        return "regular expression" if self.regex is not None else "list of choices" if self.choices else "JSON schema"


def _write_source(form: Form) -> str:
    from llguidance import LLMatcher

    return LLMatcher.grammar_from_lark(f"{_NO_FORCING}\n{_rules(form)}")


def _rules(form: Form) -> str:
    if form.regex is not None:
        from llguidance import regex_to_lark

        check_optional_runs([form.regex])
        return f"start: /{regex_to_lark(form.regex, 'd') or '(?:)'}/"
    if form.choices:
        choices = json.dumps(form.choices, ensure_ascii=False, separators=(" | ", ":"))[1:-1]
        return "start: CHOICE\nCHOICE: " + choices.replace("\x7f", r"\u007f")
    schema = json.loads(form.schema) if form.schema else {"type": "object"}
    return f"start: %json {json.dumps(guard(schema))}"


class GrammarTrials:
    """Any thread may call it. Each trial has a child to itself, so none waits for another."""

    def __init__(self) -> None:
        self._idle: list[_Child] = []
        self._lock = threading.Lock()

    def tried_source(self, form: Form, spend: Callable[[float], None]) -> str:
        """A grammar that is safe to compile in this process, where it may still prove invalid.

        `spend` is told of the child's processor seconds as they pass, and may end the trial by raising.
        """
        if not hasattr(signal, "SIGPROF"):  # Windows, where the docs say that no limit holds
            return _write_source(form)
        child = self._take_child()
        try:
            source, refusal = child.ask(form, spend)
        except BaseException:
            child.stop()
            raise
        with self._lock:
            if len(self._idle) < _MAX_IDLE_CHILDREN:
                self._idle.append(child)
        if refusal:
            raise ValueError(refusal)
        return source

    def _take_child(self) -> "_Child":
        with self._lock:
            while self._idle:
                if (child := self._idle.pop()).is_running():
                    return child
        return _Child()


class _Child:
    """It is stopped when it is collected, and ends by itself if this process dies."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        arguments = map(str, (MAX_COMPILE_SECONDS, Path(__file__).parents[2], *sys.path))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _CHILD_PROGRAM, *arguments],
                stdin=theirs.fileno(),
                start_new_session=True,  # Ctrl-C is for the parent
            )
        self.stop = weakref.finalize(self, _stop, self._process, self._connection)
        try:
            self._connection.recv_bytes()
        except EOFError:
            raise RuntimeError("The process that tries constraints did not start. Its error is on stderr.") from None

    def is_running(self) -> bool:
        return self._process.poll() is None

    def ask(self, form: Form, spend: Callable[[float], None]) -> list[str]:
        """The source and the refusal, of which one is empty."""
        try:
            used = self._seconds_used()
            self._connection.send_bytes(json.dumps(form).encode())
            while not self._connection.poll(_POLL_SECONDS):
                before, used = used, self._seconds_used()
                spend(used - before)
            return list(json.loads(self._connection.recv_bytes()))
        except (EOFError, ConnectionError, psutil.NoSuchProcess):
            status = self._process.wait()
        if status == -signal.SIGPROF:
            cause = f"compiling it takes over the limit of {MAX_COMPILE_SECONDS:g} s of processor time"
        elif status in (-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGBUS):
            cause = "llguidance runs out of stack or memory on it"
        else:
            raise RuntimeError(f"The process that tries constraints ended with status {status}.")
        raise ValueError(f"The {form.name} is too complex: {cause}.")

    def _seconds_used(self) -> float:
        times = psutil.Process(self._process.pid).cpu_times()
        return times.user + times.system


def _stop(process: subprocess.Popen[bytes], connection: Connection) -> None:
    process.kill()
    process.wait()
    connection.close()


class _SingleBytes:
    """A vocabulary, as llguidance takes one. The work that grows with a real one is within llguidance's limits."""

    def __init__(self) -> None:
        self.tokens = [*(bytes([byte]) for byte in range(256)), b"<end>"]
        self.eos_token_id, self.bos_token_id, self.special_token_ids = 256, None, [256]

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def run_trials(seconds: float) -> None:
    """The child's whole life. It answers on its standard input, which is a socket."""
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

    vocabulary, limits = LLTokenizer(TokenizerWrapper(_SingleBytes()), slices=[]), LLParserLimits(verbose_errors=False)
    # The kernel then ends this process when the timer runs out, whatever the parent had set for the signal.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    with Connection(sys.stdin.fileno()) as connection, suppress(EOFError, ConnectionError):
        connection.send_bytes(b"ready")
        while True:
            form, source, refusal = Form(*json.loads(connection.recv_bytes())), "", ""
            signal.setitimer(signal.ITIMER_PROF, seconds)
            try:
                source = _write_source(form)
                LLMatcher(vocabulary, source, log_level=0, limits=limits).compute_bitmask()
            except ValueError as error:
                refusal = str(error)
            signal.setitimer(signal.ITIMER_PROF, 0)
            connection.send_bytes(json.dumps([source, refusal]).encode())
