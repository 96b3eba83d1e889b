"""Steps the engine on its callers' own threads. `LLM` and `llm.engine` are built on this."""

from collections.abc import Generator, Iterable, Sequence

from tqdm.auto import tqdm

from hybridlm.engine.arguments import as_request_ids, check_request_id
from hybridlm.engine.core import Engine
from hybridlm.engine.deltas import GrowingOutput
from hybridlm.engine.interrupts import deferred_interrupt
from hybridlm.engine.request import Request
from hybridlm.inputs import Prompt
from hybridlm.outputs import RequestOutput
from hybridlm.sampling_params import SamplingParams


class Driver:
    """Several callers may have requests open. Whichever of them takes a step hands each delta to its owner."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._open: dict[Request, tuple[GrowingOutput, dict[GrowingOutput, None]]] = {}

    def submit(self, outputs: Sequence[GrowingOutput], changed: dict[GrowingOutput, None], *, stream: bool) -> None:
        """An output is put in `changed` when it finishes or, with `stream`, whenever it grows."""
        with self.engine.paused(), deferred_interrupt():
            self._open.update({output.request: (output, changed) for output in outputs})
            self.engine.submit([output.request for output in outputs], stream=stream)

    def step(self) -> None:
        with self.engine.paused(), deferred_interrupt():  # a delta that is lost here is lost for good
            # The outputs grow in place, which spares an object for each delta.
            deltas = self.engine.step()
            for sequence, request, length, total in deltas.rows():
                (output, changed), reason = self._open[request], deltas.ends.get(sequence)
                request.grow(output.so_far[sequence.index], sequence, length, total, reason)
                if reason:
                    output.num_unfinished -= 1
                    if not output.num_unfinished:
                        del self._open[request]
                if request.streams or not output.num_unfinished:
                    changed[output] = None

    def finish(self, requests: Sequence[Request], *, use_tqdm: bool) -> list[RequestOutput]:
        """If this is interrupted, the requests are aborted."""
        outputs = [GrowingOutput(request) for request in requests]
        finished: dict[GrowingOutput, None] = {}
        try:
            self.submit(outputs, finished, stream=False)
            with tqdm(total=len(requests), desc="Generating", unit="prompt", disable=not use_tqdm) as progress:
                while (num_finished := len(finished)) < len(requests):
                    progress.update(num_finished - progress.n)
                    self.step()
                progress.update(len(requests) - progress.n)
        finally:
            self.engine.abort(requests)
        return [output.output() for output in outputs]

    def stream(self, request: Request) -> Generator[RequestOutput]:
        growing, finished = GrowingOutput(request), False
        changed: dict[GrowingOutput, None] = {}
        try:
            self.submit([growing], changed, stream=True)
            while not finished:
                while not changed:
                    self.step()
                with self.engine.paused():
                    changed.clear()
                    output = growing.output()
                finished = output.finished
                yield output
        finally:
            self.engine.abort([request])


class Stepper:
    """`llm.engine`, for callers that take the steps themselves. One thread at a time may call it."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._engine = driver.engine
        self._open: dict[str, Request] = {}
        self._due: dict[GrowingOutput, None] = {}  # kept until returned, so that an interrupted step loses no output

    def add_request(self, request_id: str, prompt: Prompt, params: SamplingParams | None = None) -> None:
        """Queue a request. Those added between the same two steps are queued together, and share their prefixes."""
        check_request_id(request_id, self._open)
        request = self._engine.factory.from_prompt(prompt, params, request_id)
        with deferred_interrupt():
            self._driver.submit([GrowingOutput(request)], self._due, stream=True)
            self._open[request_id] = request

    def abort_request(self, request_id: str | Iterable[str]) -> None:
        """Free all that a request holds. The next `step` returns its last output. An unknown id does nothing."""
        with deferred_interrupt():
            self._engine.abort([self._open.pop(id_) for id_ in as_request_ids(request_id) if id_ in self._open])

    def step(self) -> list[RequestOutput]:
        """Start one forward pass, and return the requests that the pass before it advanced, each whole so far."""
        self._driver.step()
        with self._engine.paused():
            outputs = [due.output() for due in self._due if due.num_unfinished or self._close(due.request)]
            self._due.clear()
        return outputs

    def has_unfinished_requests(self) -> bool:
        """Whether a request that was added here, and not aborted, has yet to come out of `step` as finished."""
        return bool(self._open)

    def _close(self, request: Request) -> bool:
        """False for one that was aborted, if its id is in use again."""
        if is_latest := self._open.get(request.request_id, request) is request:
            self._open.pop(request.request_id, None)
        return is_latest
