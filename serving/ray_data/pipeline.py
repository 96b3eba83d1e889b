"""The driver's side of a job: one dataset from start to end, fed a few batches ahead of its answers."""

import logging
import os
import pickle
import warnings
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

import ray
from ray.data import ActorPoolStrategy, DataContext
from ray.data.exceptions import ExecutionTimeoutError
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from hybridlm.engine import Options
from serving.ray_data.batches import Row, cut, with_photos
from serving.ray_data.cluster import Placement
from serving.ray_data.desk import Desk, Tickets
from serving.ray_data.worker import MAX_DEATHS, Worker
from serving.table.answering import Answered
from serving.table.questionnaire import Questionnaire

GPU_BATCH_ROWS, CPU_BATCH_ROWS = 256, 32
"""An engine drains at the end of each batch, and a kill loses the batches under way."""
_BATCHES_PER_ENGINE = 2
"""One at work and one waiting. This bounds the driver's memory."""


def answer(
    placement: Placement, options: Options, questionnaire: Questionnaire, rows: Iterable[Row]
) -> Generator[Answered]:
    """On the Ray that this process has joined. `rows` is read on the calling thread."""
    batches = enumerate(cut(rows, GPU_BATCH_ROWS if placement.num_gpus else CPU_BATCH_ROWS))
    # Beside the driver, so that the loss of another machine does not take it.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    desk: Any = ray.remote(Desk).options(num_cpus=0, scheduling_strategy=here).remote()
    unanswered: set[int] = set()

    def top_up() -> None:
        room = _BATCHES_PER_ENGINE * placement.num_engines
        for ticket, batch in islice(batches, room - len(unanswered)):
            ray.get(desk.add.remote([ray.put(with_photos(batch, questionnaire))]))
            unanswered.add(ticket)
        if len(unanswered) < room:
            ray.get(desk.close.remote())

    try:
        top_up()
        with closing(_outcomes(desk, placement, _with_absolute_paths(options), questionnaire)) as outcomes:
            for ticket, outcome in outcomes:
                if isinstance(outcome, str):
                    raise ValueError(outcome)
                if ticket in unanswered:  # Ray may run a batch again to rebuild what a lost machine held
                    unanswered.remove(ticket)
                    yield from outcome
                    ray.get(desk.forget.remote(ticket))
                    top_up()
        assert not unanswered
    except (RayError, ExecutionTimeoutError) as error:
        raise ValueError(f"The job failed on Ray. {error}") from None
    finally:
        desk.close.remote()  # ends the reader


def _outcomes(
    desk: Any, placement: Placement, options: Options, questionnaire: Questionnaire
) -> Generator[tuple[int, list[Answered] | str]]:
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "The minimum number of concurrent actors")  # of a table with few batches
    with DataContext.current(_context()):
        # The reader's resources differ from a worker's, which keeps Ray Data from fusing the two into one task.
        tickets = ray.data.read_datasource(Tickets(desk), num_cpus=0, override_num_blocks=1)
        answers = tickets.map_batches(
            Worker,
            fn_constructor_args=(desk, options, questionnaire),
            batch_size=1,
            batch_format="pyarrow",
            compute=ActorPoolStrategy(size=placement.num_engines, max_tasks_in_flight_per_actor=1),
            num_gpus=placement.num_gpus,
            num_cpus=placement.num_cpus,
        )
        for table in answers.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for row in table.to_pylist():
                yield row["ticket"], pickle.loads(row["outcome"])


def _context() -> DataContext:
    context = DataContext.get_current().copy()
    context.target_max_block_size = 1  # or a task would hold its rows back until they fill 128 MiB
    context.max_consecutive_actor_init_deaths = MAX_DEATHS - 1
    context.enable_progress_bars = context.print_on_execution_start = False
    return context


def _with_absolute_paths(options: Options) -> Options:
    """A worker has another working directory."""
    if options.model != "demo" and os.path.isdir(options.model):
        options = replace(options, model=os.path.abspath(options.model))
    if options.download_dir is not None:
        options = replace(options, download_dir=os.path.abspath(os.path.expanduser(options.download_dir)))
    return options
