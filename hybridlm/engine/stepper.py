"""The engine's own door, for callers that drive the loop themselves."""

from collections.abc import Iterable

from hybridlm.engine.core import Engine
from hybridlm.engine.factory import RequestFactory
from hybridlm.engine.interrupts import deferred_interrupt
from hybridlm.engine.request import Request
from hybridlm.inputs import Prompt
from hybridlm.outputs import RequestOutput
from hybridlm.sampling_params import SamplingParams


class Stepper:
    """Reached as `llm.engine`. One thread at a time may call it."""

    def __init__(self, loop: Engine, factory: RequestFactory) -> None:
        self._core = loop
        self._factory = factory
        self._open: dict[str, Request] = {}
        self._due: dict[Request, None] = {}  # kept until returned, so that an interrupted step loses no output

    def add_request(self, request_id: str, prompt: Prompt, params: SamplingParams | None = None) -> None:
        """Queue a request. Those added between the same two steps are queued together, and share their prefixes."""
        if not isinstance(request_id, str):
            raise ValueError(f"request_id must be a string, got a {type(request_id).__name__}.")
        if request_id in self._open:
            raise ValueError(f"The request_id {request_id!r} belongs to an unfinished request.")
        request = self._factory.from_prompt(prompt, params, request_id)
        with deferred_interrupt():
            self._core.submit([request], self._note_change)
            self._open[request_id] = request

    def abort_request(self, request_id: str | Iterable[str]) -> None:
        """Free all that a request holds. The next `step` returns its last output. An unknown id does nothing."""
        ids = request_id if isinstance(request_id, Iterable) and not isinstance(request_id, str) else [request_id]
        with deferred_interrupt():
            self._core.abort([self._open.pop(id_) for id_ in ids if id_ in self._open])

    def step(self) -> list[RequestOutput]:
        """Start one forward pass, and return the requests that the pass before it advanced, each whole so far."""
        self._core.step()
        with self._core.paused():
            with deferred_interrupt():  # an output's text is made as it is read
                # An aborted request is left out if its id is in use again.
                outputs = [due.output() for due in self._due if self._open.get(due.request_id, due) is due]
            for output in outputs:
                if output.finished:
                    self._open.pop(output.request_id, None)
            self._due = {}
        return outputs

    def has_unfinished_requests(self) -> bool:
        """Whether a request that was added here, and not aborted, has yet to come out of `step` as finished."""
        return bool(self._open)

    def _note_change(self, request: Request) -> None:
        self._due[request] = None
