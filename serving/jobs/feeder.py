"""Keeps the engine's queue topped up from a stream of tasks, within a bound on memory."""

from collections import Counter
from collections.abc import Generator, Iterable, Sequence
from typing import Protocol

from hybridlm import SamplingParams
from hybridlm.engine import Engine, PreparedImage, Request

MAX_WAITING = 2048
"""Sequences. Many, as the scheduler keeps the state at a fork only if it has seen both branches by then."""
MAX_BYTES = 256 << 20
MIN_WAITING = 8
"""Whatever their size, or a long prompt could be computed before the next one that shares it is known."""
_LOGPROB_BYTES = _LISTED_TOKEN_BYTES = 100
_BRANCH_BYTES = 1500
"""Of an option of a decision, with its queries, whether or not it is queued yet."""


class Task(Protocol):
    """A row in the engine."""

    @property
    def requests(self) -> Sequence[Request]: ...


class Feeder[T: Task]:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._open: dict[Request, tuple[T, int]] = {}  # with the bytes that it holds, besides images
        self._images: Counter[PreparedImage] = Counter()  # requests with the same image hold one copy
        self._num_bytes = 0

    def run(self, tasks: Iterable[T]) -> Generator[T]:
        """Yields tasks as they finish, and one without requests at once.

        If a step fails, none that it ended is yielded, so a later run tries them.
        """
        upcoming = iter(tasks)
        try:
            while True:
                while self._has_room() and (task := next(upcoming, None)) is not None:
                    if task.requests:
                        self._submit(task)
                    else:
                        yield task
                if not self._open:
                    return
                for request in self._engine.step().values():
                    if not request.num_unfinished and request in self._open:
                        task, num_bytes = self._open.pop(request)
                        self._num_bytes -= num_bytes
                        self._count_images(request, -1)
                        # From the end, as requests mostly finish in their order.
                        if not any(each in self._open for each in reversed(task.requests)):
                            yield task
        finally:
            self._engine.abort(self._open)

    def _has_room(self) -> bool:
        waiting = self._engine.stats().waiting_sequences  # a large decision queues its branches a part at a time
        return waiting < MIN_WAITING or (waiting < MAX_WAITING and self._num_bytes < MAX_BYTES)

    def _submit(self, task: T) -> None:
        for request in task.requests:
            num_bytes = _bytes_of(request)
            self._open[request] = task, num_bytes
            self._num_bytes += num_bytes
            self._count_images(request, 1)
        self._engine.submit(task.requests)

    def _count_images(self, request: Request, sign: int) -> None:
        for image in request.images:
            was_held = image in self._images
            self._images[image] += sign
            if not self._images[image]:
                del self._images[image]
            self._num_bytes += ((image in self._images) - was_held) * image.patches.nbytes


def _bytes_of(request: Request) -> int:
    # A token is a Python integer, with a place in the text, the tree and two lists, and one more per completion.
    tokens = request.num_tree_tokens * (64 + 8 * request.params.n)
    # A branch that waits shares the prompt, but lists its question's tokens again.
    branches = _BRANCH_BYTES * request.num_branches + 8 * sum(len(each.tail) for each in request.sequences)
    return tokens + branches + _LOGPROB_BYTES * num_prompt_logprobs(request) + _settings_bytes(request.params)


def num_prompt_logprobs(request: Request) -> int:
    """At most, over all tokens of the prompt."""
    params = request.params
    if params.prompt_logprobs is None:
        return 0
    return max(0, len(request.prompt.token_ids) - params.prompt_logprob_start) * (params.prompt_logprobs + 1)


def _settings_bytes(params: SamplingParams) -> int:
    lists = (params.stop_token_ids, params.allowed_token_ids, params.logit_bias)
    return _LISTED_TOKEN_BYTES * sum(len(each or ()) for each in lists)
