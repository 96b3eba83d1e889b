"""Costly calls beside cheap ones, on an engine thread that never starts. Images and constraints are real."""

import asyncio
import threading
import uuid
from contextlib import asynccontextmanager
from unittest.mock import Mock

from PIL import Image

from hybridlm import SamplingParams, StructuredOutputsParams
from hybridlm.engine import Submission
from hybridlm.engine.constraints import grammar_trial
from hybridlm.engine.factory import RequestFactory
from hybridlm.engine.model_info import ModelInfo
from hybridlm.engine.thread import EngineThread
from hybridlm.inputs.budget import Cancelled
from hybridlm.inputs.images.photos import PhotoReader
from tests.inputs.support import demo_tokenizer
from tests.inputs.test_images import PNG, png_header, settings_of
from tests.photos import SLOT, image_prompt
from tests.server.support import PATIENCE
from tests.vision_model import END_OF_TEXT, VOCAB_SIZE

HUGE = image_prompt(SLOT * 3, [png_header(8900, 8900)] * 3)
PHONE_PHOTO = image_prompt(SLOT, [png_header(3024, 4032)])
SMALL = image_prompt(SLOT, [PNG])


class Bench:
    """Decoding an image of 8,900 pixels a side goes on until it is cancelled. Others are done at once."""

    def __init__(self, monkeypatch):
        self.decoding, self.stopped, self.prompts_built = threading.Semaphore(0), threading.Semaphore(0), []
        model = ModelInfo(demo_tokenizer(), VOCAB_SIZE, frozenset([END_OF_TEXT]), 4096, 0, True, str, settings_of())
        self.thread = EngineThread(Mock(factory=RequestFactory(model, None, 0, find_boundary=False)))

        def decode(reader, data, budget):
            if data == png_header(8900, 8900):
                self.decoding.release()
                while not threading.Event().wait(0.005):
                    budget.spend()
            return reader._cut(Image.new("RGB", (96, 64) if data == PNG else (1008, 756)))

        monkeypatch.setattr(PhotoReader, "_decode", decode)

    async def call(self, *prompts, params=None, request_id="", message_bytes=100, slow=True):
        def submission(prompt):
            def build(factory, request_id):
                try:
                    request = factory.from_prompt(prompt, params, request_id)
                except Cancelled:
                    self.stopped.release()
                    raise
                self.prompts_built.append(prompt)
                return request

            return Submission(request_id or uuid.uuid4().hex, build)

        with self.thread.open(list(map(submission, prompts))) as call:
            await call.submit(message_bytes, slow_to_build=slow)
            if not call.requests:
                return [delta.finish_reason async for update in call.updates() for delta in update.deltas]
            return [request.prompt for request in call.requests]

    @asynccontextmanager
    async def beside(self, calls):
        tasks = [asyncio.create_task(call) for call in calls]
        try:
            async with asyncio.timeout(PATIENCE):
                yield tasks
        finally:
            for task in tasks:
                task.cancel()


async def happens(semaphore):
    assert await asyncio.to_thread(semaphore.acquire, timeout=PATIENCE)


def test_huge_images_hold_up_no_long_prompt_and_no_smaller_image_and_stop_with_their_call(monkeypatch):
    async def run():
        bench = Bench(monkeypatch)
        async with bench.beside(bench.call(HUGE) for _ in range(20)):
            await happens(bench.decoding)
            assert (await bench.call("A long prompt.", message_bytes=1 << 20, slow=False))[0].token_ids
            group = [SMALL, PHONE_PHOTO, "Text."]
            assert [len(prompt.images) for prompt in await bench.call(*group)] == [1, 1, 0]
            assert bench.prompts_built[1:] == group  # each once, though the group has changed lanes
            assert not bench.stopped.acquire(blocking=False)
        await happens(bench.stopped)

    asyncio.run(run())


def test_an_abort_stops_the_decoding_too(monkeypatch):
    async def run():
        bench = Bench(monkeypatch)
        async with bench.beside([bench.call(HUGE, request_id="huge")]) as (task,):
            await happens(bench.decoding)
            bench.thread.abort_ids(["huge"])
            assert await task == ["abort"]

    asyncio.run(run())


def test_slow_constraints_hold_up_no_other(monkeypatch):
    monkeypatch.setattr(grammar_trial, "MAX_COMPILE_SECONDS", 600)
    slow, quick = (
        SamplingParams(structured_outputs=StructuredOutputsParams(regex=regex))
        for regex in ("(?i)" + r"[\s\S]" * 20_000, "a+")
    )

    async def run():
        bench = Bench(monkeypatch)
        async with bench.beside(bench.call("Slow", params=slow) for _ in range(2)) as tasks:
            await asyncio.sleep(0)
            assert (await bench.call("Quick", params=quick))[0].token_ids
            assert not any(task.done() for task in tasks)

    asyncio.run(run())
