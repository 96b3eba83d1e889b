import asyncio
import random
from collections import Counter
from itertools import batched
from typing import NamedTuple

import grpc
import psutil
import pytest

from serving.proto import hybridlm_pb2 as pb
from serving.proto.hybridlm_pb2_grpc import EngineStub
from tests.demo import MARKER
from tests.server.support import ANSWERS, LISTING, QUESTIONS

ROUNDS, TENANTS = 5, 50


class Soak(NamedTuple):
    requests: int
    streams: int
    stop_strings: int
    """Each makes a request 1 KiB larger, so that a few requests that stay in memory show as well as many do."""


async def one_request(stub, number, soak):
    rng = random.Random(number)
    index, fate = rng.randrange(len(QUESTIONS)), rng.random()
    # Tenants come and go, so snapshots and pages are evicted throughout.
    salt = str(number * TENANTS // soak.requests + rng.randrange(2))
    request = pb.GenerateRequest(text=LISTING + MARKER + QUESTIONS[index], cache_salt=salt)
    request.sampling_params.temperature = 0
    request.sampling_params.stop.extend(f"#{number} {each}".ljust(1024) for each in range(soak.stop_strings))
    if fate < 0.1:
        request.sampling_params.ignore_eos = True
        call = stub.Generate(request)
        await (call.read() if fate < 0.05 else asyncio.sleep(rng.random() / 10))
        return "cancelled" if call.cancel() else "ended before the cancel"
    if fate < 0.15:
        request.checkpoint_positions.append(9999)
        code = await stub.Generate(request).code()
        return "invalid" if code == grpc.StatusCode.INVALID_ARGUMENT else str(code)
    text = "".join([delta.text async for response in stub.Generate(request) for delta in response.outputs])
    return "right" if text.strip() == ANSWERS[index] else f"wrong: {text!r}"


async def one_round(target, numbers, soak):
    outcomes, queue = Counter(), iter(numbers)
    async with grpc.aio.insecure_channel(target) as channel:

        async def stream():
            for number in queue:
                outcome = await one_request(EngineStub(channel), number, soak)
                outcomes[outcome] += 1

        await asyncio.gather(*(stream() for _ in range(soak.streams)))
    return outcomes


@pytest.mark.parametrize(
    "soak", [Soak(500, 24, 64), pytest.param(Soak(5000, 200, 0), marks=pytest.mark.slow)], ids=["short", "long"]
)
def test_a_soak_gives_right_answers_in_flat_memory(server, soak):
    before, outcomes, resident = server.client.stats(), Counter(), []
    for numbers in batched(range(soak.requests), soak.requests // ROUNDS):
        outcomes += asyncio.run(one_round(server.target, numbers, soak))
        resident.append(psutil.Process(server.process.pid).memory_info().rss / 2**20)
    assert set(outcomes) == {"right", "cancelled", "invalid"}
    assert (outcomes.total(), outcomes["cancelled"] > 0.09 * soak.requests) == (soak.requests, True)
    assert server.client.stats().compilations == before.compilations
    # A request takes over 8 KiB beside its stop strings, so keeping each would add over 20 MiB.
    assert resident[-1] - resident[1] < 8, resident
