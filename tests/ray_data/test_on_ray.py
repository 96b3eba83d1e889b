"""One local Ray, which is told that it has two GPUs. Each worker takes seconds to start, so there are few jobs."""

import ipaddress
import re
import time
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest

from serving.table.record import Record
from tests.demo import LIMIT_FLAGS, LIMITS
from tests.ray_data.jobs import assert_same_answers, descendants
from tests.table.jobs import ROOT, listings

ray = pytest.importorskip("ray")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray", "ignore:os.fork:RuntimeWarning")


@pytest.fixture(scope="module")
def earlier_sockets():
    """What other tests left open in this process before Ray started, such as a connection to the model hub."""
    return {(each.laddr, each.raddr) for each in psutil.Process().net_connections("inet")}


@pytest.fixture(scope="module")
def processes(ray_environment, earlier_sockets):
    """Returns Ray's processes, with their command lines."""
    from serving.ray_data.cluster import local_ray

    others = set(descendants())

    def current():
        return {process: command for process, command in descendants().items() if process not in others}

    with local_ray(num_cpus=1, num_gpus=2):
        yield current
        started = current()
    assert not psutil.wait_procs(started, timeout=60)[1]


@pytest.fixture
def on_ray(processes, job, monkeypatch):
    """Runs the job on this file's Ray, four rows to a batch."""
    monkeypatch.setattr("serving.ray_data.cluster.local_ray", nullcontext)
    monkeypatch.setattr("serving.ray_data.pipeline.GPU_BATCH_ROWS", 4)
    return lambda *flags, **keywords: job.run("--ray", "local", *LIMIT_FLAGS, *flags, **keywords)


def after_each_row(monkeypatch, call):
    add = Record.add
    monkeypatch.setattr(Record, "add", lambda record, answered: (add(record, answered), call()))


def frozen_at_work(processes):
    """Stops a worker that holds a batch, if there is one. Ray names a process after the method that it is running."""
    for worker in workers(processes):
        worker.suspend()
        if ".submit" in worker.cmdline()[0]:
            return worker
        worker.resume()
    return None


def workers(processes):
    return [process for process, command in processes().items() if command.startswith("ray::MapWorker")]


def assert_private(processes, earlier_sockets):
    """Of the driver too, which listens for its workers."""
    listening, peers = [], []
    for process in (*processes(), psutil.Process()):
        try:
            connections = process.net_connections("inet")
        except psutil.NoSuchProcess:
            continue
        connections = [each for each in connections if (each.laddr, each.raddr) not in earlier_sockets]
        listening += [connection.laddr.ip for connection in connections if not connection.raddr]
        peers += [connection.raddr.ip for connection in connections if connection.raddr]
    addresses = {ipaddress.ip_address(ip.removeprefix("::ffff:")) for ip in listening + peers}
    assert len(listening) >= 5 and all(address.is_loopback for address in addresses), addresses


def test_a_job_begun_without_ray_goes_on_with_two_workers_and_outlives_one(
    job, on_ray, processes, earlier_sockets, monkeypatch
):
    rows = listings(48)
    rows[37] = ("lamp " * 20_000, "red", "$1")
    job.write(rows)
    assert job.run() == 1
    expected = job.rows()
    assert len({row["cost"] for row in expected}) > 40  # so an answer beside the wrong row would show
    job.output.unlink()
    job.journal.write_text("".join(job.journal.read_text().splitlines(keepends=True)[:6]))
    killed = []

    def kill_one_at_work():
        if not killed and len(job.journaled()) > 12 and (worker := frozen_at_work(processes)):
            killed.append(len(workers(processes)))
            worker.kill()
            assert_private(processes, earlier_sockets)

    after_each_row(monkeypatch, kill_one_at_work)
    assert on_ray() == 1
    assert killed == [2]
    assert "Resuming: 5 of 48 rows are done." in job.err and "Ray runs 2 engines, with 1 GPU for each." in job.err
    assert sorted(job.journaled()) == list(range(1, 49))
    assert_same_answers(job.rows(), expected)
    assert job.num_starts == 1  # the driver loaded no model for the second run


def test_ray_keeps_to_loopback_and_sends_no_usage_statistics(processes, earlier_sockets):
    @ray.remote(num_cpus=0)
    def in_a_worker():
        from ray._common.usage.usage_lib import usage_stats_enabled

        return usage_stats_enabled(), ray.util.get_node_ip_address()

    assert ray.get(in_a_worker.remote()) == (False, "127.0.0.1")
    assert_private(processes, earlier_sockets)
    programs = {Path(word).name for command in processes().values() for word in command.split()[:3]}
    assert "raylet" in programs and "log_monitor.py" in programs
    assert "dashboard.py" not in programs  # it sends the statistics, and asks clouds' metadata addresses in any case


def test_the_stage_in_the_docs_prints_what_it_says(processes, monkeypatch, capsys):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "ray.md").read_text(), re.S)
    monkeypatch.setattr(ray, "init", lambda address: None)
    exec(code.replace('"model": "demo"', f'"model": "demo", **{LIMITS}'), names := {})
    printed = [line for line in capsys.readouterr().out.splitlines() if re.match(r"\d{4} ", line)]
    assert printed == re.findall(r"^# (\d{4} .*)", code, re.M) and len(printed) == 3
    added = ["color", "color_confidence", "error"]
    assert [list(row) for row in names["rows"]] == [[*row, *added] for row in names["listings"]]
    assert [{name: row[name] for name in row if name not in added} for row in names["rows"]] == names["listings"]


@pytest.mark.slow
def test_the_job_ends_on_the_other_worker_if_a_lost_ones_gpu_stays_away(job, on_ray, processes, monkeypatch):
    @ray.remote(num_cpus=0, num_gpus=1)
    class Squatter:
        def is_in(self):
            return True

    job.write(listings(48))
    squatters = []

    def take_one_away():
        if not squatters and len(job.journaled()) > 12 and (worker := frozen_at_work(processes)):
            squatters.append(Squatter.remote())
            ray.wait([squatters[0].is_in.remote()], timeout=0.5)  # first in the queue for the GPU
            worker.kill()
            ray.get(squatters[0].is_in.remote())

    after_each_row(monkeypatch, take_one_away)
    assert on_ray() == 0
    ray.kill(squatters[0])
    assert sorted(job.journaled()) == list(range(1, 49))


@pytest.mark.slow
def test_a_model_that_does_not_load_is_named(job, on_ray, tmp_path_factory):
    assert on_ray(model=str(tmp_path_factory.mktemp("empty"))) == 2
    assert re.search(r"error: The model does not load on .*config\.json", job.err)
    assert "Traceback" not in job.err and not job.output.exists() and not job.journal.exists()


@pytest.mark.slow
def test_a_job_is_refused_while_others_hold_the_gpus(job, on_ray, monkeypatch):
    group = ray.util.placement_group([{"GPU": 2}])
    assert group.wait(60)
    while ray.available_resources().get("GPU"):
        time.sleep(0.1)
    monkeypatch.setattr("serving.ray_data.cluster._SECONDS_TO_FREE", 0)
    assert on_ray() == 2 and "Other jobs hold Ray's GPUs: an engine needs 1, and 0 are free." in job.err
    ray.util.remove_placement_group(group)
