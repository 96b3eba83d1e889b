"""Steps the engine on its callers' own threads. `LLM` and `llm.engine` are built on this."""

from collections.abc import Generator, Iterable, Sequence

from tqdm.auto import tqdm

from hybridlm.engine.arguments import as_request_ids, check_request_id
from hybridlm.engine.core import Engine
from hybridlm.engine.request import Request
from hybridlm.inputs import Prompt
from hybridlm.outputs import RequestOutput
from hybridlm.sampling_params import SamplingParams


class Driver:
    """Several callers may have requests open. Whichever of them takes a step tells the owner of each that changed."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._due_of: dict[Request, dict[Request, None]] = {}

    def submit(self, requests: Sequence[Request], due: dict[Request, None], *, stream: bool) -> None:
        """A request is put in `due` when it finishes or, with `stream`, whenever it grows."""
        with self.engine.paused(), self.engine.interrupts.deferred():
            self._due_of |= dict.fromkeys(requests, due)
            self.engine.submit(requests, stream=stream)

    def step(self) -> None:
        with self.engine.paused(), self.engine.interrupts.deferred():  # a change that is lost here is lost for good
            for request in self.engine.step().values():
                if request.num_unfinished:
                    if request.streams:
                        self._due_of[request][request] = None
                elif request in self._due_of:  # several of its completions may have ended
                    self._due_of.pop(request)[request] = None

    def finish(self, requests: Sequence[Request], *, use_tqdm: bool) -> list[RequestOutput]:
        """If this is interrupted, the requests are aborted."""
        due: dict[Request, None] = {}
        outputs: dict[Request, RequestOutput] = {}
        try:
            self.submit(requests, due, stream=False)
            with tqdm(total=len(requests), desc="Generating", unit="prompt", disable=not use_tqdm) as progress:
                while len(outputs) < len(requests):
                    if due:
                        request, _ = due.popitem()
                        outputs[request] = request.output()
                        progress.update()
                    else:
                        self.step()
        finally:
            self.engine.abort(requests)
        return [outputs[request] for request in requests]

    def stream(self, request: Request) -> Generator[RequestOutput]:
        due: dict[Request, None] = {}
        finished = False
        try:
            self.submit([request], due, stream=True)
            while not finished:
                while not due:
                    self.step()
                with self.engine.paused():
                    due.clear()
                    output = request.output()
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
        self._due: dict[Request, None] = {}  # kept until returned, so that an interrupted step loses no output

    def add_request(self, request_id: str, prompt: Prompt, params: SamplingParams | None = None) -> None:
        """Queue a request. Those added between the same two steps are queued together, and share their prefixes."""
        check_request_id(request_id, self._open)
        request = self._engine.factory.from_prompt(prompt, params, request_id)
        with self._engine.interrupts.deferred():
            self._driver.submit([request], self._due, stream=True)
            self._open[request_id] = request

    def abort_request(self, request_id: str | Iterable[str]) -> None:
        """Free all that a request holds. The next `step` returns its last output. An unknown id does nothing."""
        with self._engine.interrupts.deferred():
            self._engine.abort([self._open.pop(id_) for id_ in as_request_ids(request_id) if id_ in self._open])

    def step(self) -> list[RequestOutput]:
        """Start one forward pass, and return the requests that the pass before it advanced, each whole so far."""
        with self._engine.paused():
            with self._engine.interrupts.deferred():
                self._driver.step()
                outputs = [each.output() for each in self._due if each.num_unfinished or not self._is_replaced(each)]
            for output in outputs:
                if output.finished:
                    self._open.pop(output.request_id, None)
            self._due.clear()
        return outputs

    def has_unfinished_requests(self) -> bool:
        """Whether a request that was added here, and not aborted, has yet to come out of `step` as finished."""
        return bool(self._open)

    def _is_replaced(self, request: Request) -> bool:
        """It was aborted, and its id is in use again."""
        return self._open.get(request.request_id, request) is not request
