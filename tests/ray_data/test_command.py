"""`hybridlm ask --ray` as a program of its own."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest

from hybridlm.engine import Options, start
from tests.demo import LIMIT_FLAGS, LIMITS
from tests.photos import photo
from tests.ray_data.jobs import assert_same_answers, descendants
from tests.table.jobs import ROOT, SIZE, listings
from tests.vision_model import write_vision_model

pytest.importorskip("ray")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("ray_environment", "interruptible"),
    pytest.mark.filterwarnings("ignore:os.fork:RuntimeWarning"),
]


@contextmanager
def running(job, *flags, model="demo"):
    command = [sys.executable, "-m", "serving", *job.arguments(model), *LIMIT_FLAGS, *flags]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process):
    """The exit status, and standard error without the progress bar."""
    lines = process.communicate(timeout=600)[1].splitlines()
    return process.returncode, [line for line in lines if line and not line.startswith("Rows: ")]


def test_ctrl_c_and_a_kill_leave_no_process_and_the_same_command_resumes(job):
    job.write(rows := listings(130))
    for stop, status in ((lambda pid: os.killpg(pid, signal.SIGINT), 130), (lambda pid: os.kill(pid, 9), -9)):
        size = job.journal.stat().st_size if job.journal.exists() else 0
        with running(job, "--ray", "local") as process:
            while not job.journal.exists() or job.journal.stat().st_size <= size:
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.05)
            children = descendants(psutil.Process(process.pid))
            stop(process.pid)
            returncode, lines = finish(process)
        assert returncode == status and not any("Traceback" in line for line in lines), lines
        psutil.wait_procs(children, timeout=120, callback=children.pop)  # after a kill, two agents take a minute
        assert [name for child, name in children.items() if child.status() != psutil.STATUS_ZOMBIE] == []
    with running(job, "--ray", "local") as process:
        returncode, (resuming, *others) = finish(process)
    assert returncode == 0 and resuming.startswith("Resuming: ")
    assert others == ["Ray has no GPUs, so it runs one engine on the CPUs of each machine: 1 engine."]
    assert sorted(job.journaled()) == list(range(1, 131))
    assert job.column("cost") == [price for _, _, price in rows]


def test_photos_and_a_relative_model_reach_the_workers_of_a_joined_ray(job, tmp_path_factory):
    import ray

    from serving.ray_data.cluster import local_ray

    model = write_vision_model(tmp_path_factory.mktemp("vision"))
    job.engine = start(Options(model=model, enforce_eager=True, **LIMITS))
    for seed in (1, 2):
        photo(64, 64, seed).save(job.folder / f"{seed}.png")
    (job.folder / "4.png").write_text("no photo")
    job.write([("a", "1.png"), ("a", "2.png"), ("a", "3.png"), ("a", "4.png"), ("a", "")], ("text", "photo"))
    job.ask(SIZE | {"levels": [{"label": "a"}, {"label": "b"}]})
    assert job.run("--image-column", "photo") == 1
    expected = job.rows()
    assert len({row["bulk"] for row in expected}) == 4
    job.output.unlink()
    job.journal.unlink()
    with local_ray(num_cpus=1) as address:
        with running(job, "--image-column", "photo", "--ray", address, model=os.path.relpath(model, ROOT)) as process:
            status, lines = finish(process)
        assert status == 1 and "1 engine" in lines[-1], lines
        assert [node["Alive"] for node in ray.nodes()] == [True]
    assert_same_answers(job.rows(), expected, scores=["bulk"])


def test_a_port_that_is_not_rays_is_named(job):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        with running(job, "--ray", address) as process:
            status, lines = finish(process)
    assert status == 2 and lines[-1].startswith(f"hybridlm: error: Cannot join Ray at {address}."), lines
