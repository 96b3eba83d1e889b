"""Whose an output file is, and how a job resumes from it."""

import errno
import fcntl
import hashlib
import io
import json
import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from benchmarks.common import as_flags
from hybridlm.engine.startup import start
from serving.batch.output import OutputFile
from tests.batch.support import DATA, ROOT, SIZES, completion, sampled

# Whose output it is


def test_another_jobs_output_is_left_alone(job, tmp_path):
    job.write(sampled(2))
    assert job.run() == 0
    first, second = job.output.read_bytes().splitlines(keepends=True)
    job.assert_refused('made with {"model": "demo"}, not {"model": "other"}', model="other")
    job.assert_refused('"seed": 1', "--seed=1")
    for content, message in (
        (b"notes\n", "not written by run-batch"),
        (b'{"id": "batch_req_123", "custom_id": "r0"}', "not written by run-batch"),
        (b"\0\0\0", "not written by run-batch"),
        (first + b"notes", "line 2 is damaged"),
        (first[:-9] + b"\n" + second[:-9], "line 1 is damaged"),
        (first + first, "one too many"),
        (first.replace(b'"version": 2', b'"version": 3'), "format version 3"),
        (first + second.replace(b'"version": 2', b'"version": 1'), "the rows before it have 2"),
    ):
        job.output.write_bytes(content)
        job.assert_refused(message)
    job.write(sampled(3))
    for content, message in ((first + second[:-9], "another input"), (first[:60], "damaged")):
        job.output.write_bytes(content)
        job.assert_refused(message)


def test_an_output_that_cannot_serve_is_refused(job, tmp_path):
    job.write(sampled(1))
    job.assert_refused("window", "--window=0")
    job.output.hardlink_to(job.input)
    job.assert_refused("is the input")
    job.output = tmp_path / "missing" / "out.jsonl"
    job.assert_refused("Cannot write")
    job.output = tmp_path / "busy.jsonl"
    with job.output.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        job.assert_refused("Another run")
    job.output = tmp_path
    assert job.run() == 2 and "regular file" in job.err


def test_a_mistyped_model_does_not_claim_the_output(job, tmp_path, monkeypatch):
    job.write(["bad", completion("a")])
    with monkeypatch.context() as patch:
        patch.setattr("serving.batch.job.start", start)
        assert job.run(model=str(tmp_path)) == 2
    assert job.run() == 1 and len(job.rows()) == 2


# Resuming


def test_a_run_resumes_from_any_cut_with_the_same_samples(job):
    job.write(sampled(6))
    assert job.run() == 0
    whole, expected = job.output.read_bytes(), job.choices()
    assert len({choice["text"] for (choice,) in expected.values()}) > 3
    end = whole.index(b"\n") + 1
    cuts = [whole[:size] for size in (0, 1, 20, end - 1, end, end + 100, len(whole) - 1)]
    rewritten = json.dumps(json.loads(whole[:end]), sort_keys=True).encode()
    for content in (*cuts, whole[:end] + b"\0" * 50, whole[end:], rewritten):
        job.output.write_bytes(content)
        assert job.run("--max-num-seqs=4", "--window=2") == 0
        assert job.choices() == expected
        assert job.output.read_bytes().startswith(content[: content.rfind(b"\n") + 1])
    job.output.write_bytes(whole)
    job.input.write_bytes(job.input.read_text().replace("\n", "\r\n").encode("utf-16"))
    num_starts = job.num_starts
    assert job.run() == 0
    assert (job.output.read_bytes(), job.num_starts) == (whole, num_starts)


def test_a_half_finished_job_of_version_1_resumes(job):
    """The fixture is a job with `--seed 7` whose output is cut off in its fourth row. It never changes."""
    shutil.copy(DATA / "batch_v1" / "in.jsonl", job.input)
    shutil.copy(DATA / "batch_v1" / "out.jsonl", job.output)
    kept = job.output.read_bytes().rpartition(b"\n")[0]
    assert job.run("--seed=7") == 1
    assert job.output.read_bytes().startswith(kept) and "Earlier runs wrote 3" in job.out
    assert sorted(job.rows()) == [1, 2, 4, 5, 6, 7] and len(job.bodies()) == 5


def test_each_row_is_in_the_file_before_the_next_is_written(job, monkeypatch):
    """So a kill, which flushes nothing, loses no row that was written."""
    write, found = OutputFile.write, []

    def write_and_look(self, row):
        write(self, row)
        found.append(job.output.read_bytes().count(b"\n"))

    monkeypatch.setattr(OutputFile, "write", write_and_look)
    job.write(sampled(4))
    assert job.run() == 0 and found == [1, 2, 3, 4]


def test_a_line_with_no_seed_gets_the_same_one_in_any_process(job):
    seed = int.from_bytes(hashlib.sha256(b"7 0 unseeded").digest()[:8])
    seeds = {"unseeded": None, "same": seed, "other": seed + 1}
    job.write(completion(name, "Product:", temperature=3, max_tokens=4, seed=seeds[name]) for name in seeds)
    assert job.run("--seed=7") == 0
    choices = job.choices()
    assert choices["unseeded"] == choices["same"] != choices["other"]


KILLED_AT_THE_FIFTH_ROW = """
import os, signal, sys
from serving.batch.output import OutputFile
from serving.cli import main

def write(self, row, write=OutputFile.write):
    write(self, row)
    if self.num_rows == 5:
        os.kill(os.getpid(), signal.SIGKILL)

OutputFile.write = write
main(sys.argv[1:])
"""


@pytest.mark.slow
def test_after_a_kill_the_same_command_resumes(job):
    job.write(sampled(20))
    assert job.run() == 0
    expected = job.choices()
    job.output.unlink()
    command = ["run-batch", "demo", "-i", job.input, "-o", job.output, *as_flags(SIZES)]
    done = subprocess.run([sys.executable, "-c", KILLED_AT_THE_FIFTH_ROW, *command], cwd=ROOT, capture_output=True)
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert len(job.rows()) == 5
    assert job.run(*as_flags(SIZES)) == 0
    assert job.choices() == expected and "has 5 of 20 rows" in job.err


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("fault", ["Ctrl-C", "device", "full disk", "edit"])
def test_a_run_that_is_stopped_leaves_whole_rows_and_resumes(job, engine, monkeypatch, fault):
    job.write(sampled(30))
    original, dispatch = job.input.read_bytes(), engine.runner.dispatch

    class SmallDisk(io.FileIO):
        def write(self, data):
            if (room := 3000 - job.output.stat().st_size) <= 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return super().write(data[:room])

    def faulty(*arguments):
        if job.output.stat().st_size:
            if fault == "device":
                raise RuntimeError("out of memory")
            signal.raise_signal(signal.SIGINT) if fault == "Ctrl-C" else job.write(sampled(31))
        return dispatch(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr("serving.jobs.feeder.MAX_WAITING", 0)
        if fault == "full disk":
            patch.setattr("serving.jobs.journal.io", SimpleNamespace(FileIO=SmallDisk))
        else:
            patch.setattr(engine.runner, "dispatch", faulty)
        if fault == "device":
            with pytest.raises(RuntimeError):
                job.run()
        else:
            status, message = {"Ctrl-C": (130, ""), "full disk": (2, "No space"), "edit": (2, "changed while")}[fault]
            assert job.run() == status
            assert message in job.err and "The same command resumes" in job.err
    assert 0 < len(job.rows()) < 30
    job.input.write_bytes(original)
    assert job.run() == 0 and len(job.bodies()) == 30
