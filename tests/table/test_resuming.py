"""A job goes on after any stop, and replaces no file but its own."""

import errno
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import serving.table.job
from hybridlm.engine import start
from serving.jobs.journal import Journal, open_journal
from serving.table.record import Record
from tests.demo import LIMIT_FLAGS
from tests.table.jobs import COLOR, COLORS, PRICE, ROOT, disk_of, listings

FIXTURE = ROOT / "tests" / "data" / "ask_v1"


def after_each(monkeypatch, owner, name, action):
    original = getattr(owner, name)

    def call(*arguments, **keywords):
        result = original(*arguments, **keywords)
        action()
        return result

    monkeypatch.setattr(owner, name, call)


def stop_after(job, monkeypatch, count):
    def interrupt():
        if len(job.journaled()) == count:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        after_each(patch, Record, "add", interrupt)
        assert job.run() == 130


def assert_complete(job, count=4):
    assert job.column("cost") == [price for _, _, price in listings(count)]
    assert sorted(job.journaled()) == list(range(1, count + 1))
    assert set(job.files()) == {"in.csv", "questions.json", "out.csv", "out.csv.journal"}


def test_a_finished_job_changes_nothing_and_loads_no_model(job):
    assert job.run() == 0
    files, summary, written = job.files(), job.out.partition("This run")[0], job.output.stat().st_mtime_ns
    assert job.run("--max-num-seqs", "3") == 0
    assert (job.files(), job.num_starts, job.output.stat().st_mtime_ns) == (files, 1, written)
    assert job.out.startswith(summary) and "This run: 0 prompt tokens" in job.out
    job.output.unlink()
    assert job.run() == 0
    assert (job.output.read_bytes(), job.num_starts) == (files["out.csv"], 1)


def test_after_ctrl_c_only_the_other_rows_are_asked_and_the_summary_is_the_whole_jobs(job, monkeypatch):
    stop_after(job, monkeypatch, 3)
    assert "Stopped:" in job.err and not job.output.exists()
    begun = job.journal.read_bytes()
    assert job.run() == 0
    assert job.journal.read_bytes().startswith(begun) and "Resuming: 3 of 4 rows" in job.err
    assert_complete(job)
    assert "cost: $99 (1), $98 (1), $97 (1), $96 (1)" in job.out and "All runs:" in job.out


def test_it_goes_on_from_whatever_a_kill_can_leave(job, monkeypatch):
    """The folder after each step that changes it, and with the last line or the unfinished table cut short."""
    states = []
    with monkeypatch.context() as patch:
        for owner, name in ((Journal, "write"), (serving.table.job, "write_table"), (Path, "replace")):
            after_each(patch, owner, name, lambda: states.append(job.files()))
        assert job.run() == 0
    assert ["out.csv" in state for state in states] == [False] * 7 + [True]
    for state in states[:-1]:
        journal = state["out.csv.journal"]
        last_line = journal.rfind(b"\n", 0, -1) + 1
        halved = {name: content[:20] for name, content in state.items() if name.endswith(".partial")}
        states += [state | halved | {"out.csv.journal": journal[:end]} for end in (last_line + 3, -1)]
    for state in states:
        job.restore(state)
        assert job.run() == 0
        assert_complete(job)
        assert job.journal.read_bytes().startswith(state["out.csv.journal"].rpartition(b"\n")[0])


def test_a_disk_that_fills_up_loses_no_finished_row(job):
    job.write(listings(12))
    assert job.run() == 0  # nothing is left to compile, which would be written to a cache
    job.output.unlink()
    job.journal.unlink()
    with disk_of(700):
        status = job.run()
    assert status == 2 and f"Cannot write {job.journal}" in job.err and "The same command resumes" in job.err
    assert 0 < len(job.journaled()) < 12
    assert job.run() == 0
    assert_complete(job, 12)


def test_a_table_that_does_not_fit_the_disk_is_written_by_the_next_run(job, monkeypatch):
    def fill():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        after_each(patch, serving.table.job, "write_table", fill)
        assert job.run() == 2
    assert "No space left" in job.err and set(job.files()) == {"in.csv", "questions.json", "out.csv.journal"}
    assert job.run() == 0 and job.num_starts == 1
    assert_complete(job)


def test_a_row_whose_line_is_deleted_is_asked_again(job):
    assert job.run() == 0
    job.journal.write_text(re.sub(r'\{"row": 2,.*\n', "", job.journal.read_text()))
    assert job.run() == 0
    assert job.journaled()[-1] == 2
    assert_complete(job)


def test_another_job_is_refused_with_what_differs(job, monkeypatch):
    stop_after(job, monkeypatch, 2)
    job.assert_refused("began with no --input-template", "--input-template", "{price}")
    job.assert_refused("began with no --image-column", "--image-column", "color")
    job.assert_refused('{"model": "demo"}, not {"model": "other"}', model="other")
    job.assert_refused('"dtype": "bfloat16"', "--dtype", "bfloat16")
    job.ask(COLOR, PRICE | {"instructions": "How much does it cost?"})
    job.assert_refused("began with other questions")
    job.ask(COLOR, dict(reversed(PRICE.items())))
    job.write(listings(4)[::-1])
    job.assert_refused("began with another table")
    job.write(listings(4))
    job.input.write_text(job.input.read_text().replace(",", ";"), encoding="utf-8-sig")
    assert job.run() == 0  # the same job, saved in another way


def test_no_file_but_the_jobs_own_is_replaced(job):
    os.link(job.input, job.folder / "link.csv")
    job.assert_refused("is the input", "-o", str(job.folder / "link.csv"))
    job.assert_refused("is the questions file", "-o", str(job.questions))
    (job.folder / "folder.csv").mkdir()
    job.assert_refused("regular file", "-o", str(job.folder / "folder.csv"))
    job.output.write_text("mine")
    job.assert_refused("no journal beside it says that this job wrote it")
    job.output.write_text("")
    job.journal.write_text("Dear diary")
    job.assert_refused("not written by hybridlm ask")
    job.journal.unlink()
    assert job.run() == 0
    job.output.write_bytes(job.output.read_bytes().replace(b"lamp", b"LAMP"))
    job.assert_refused("has changed since this job wrote it")


def test_an_output_that_is_a_link_stays_one(job):
    job.output.symlink_to("real.csv")
    assert job.run() == 0
    assert job.output.is_symlink() and len(job.rows()) == 4 and (job.folder / "real.csv.journal").exists()


def test_a_file_that_appears_while_the_job_runs_is_kept(job, monkeypatch):
    after_each(monkeypatch, Record, "add", lambda: job.output.write_text("mine"))
    assert job.run() == 2
    assert job.output.read_text() == "mine" and len(job.journaled()) == 4


def test_answers_are_never_put_beside_a_table_that_changed_meanwhile(job, monkeypatch):
    with monkeypatch.context() as patch:
        after_each(patch, Record, "add", lambda: job.write(listings(4)[::-1]))
        assert job.run() == 2
    assert "changed while it was in use" in job.err and not job.output.exists()
    job.write(listings(4))
    assert job.run() == 0 and job.num_starts == 1


def test_a_second_run_is_refused_while_one_runs(job):
    with open_journal(job.journal):
        job.assert_refused("Another run is writing")


def test_a_mistyped_model_claims_nothing(job, monkeypatch):
    monkeypatch.setattr("serving.table.job.start", start)
    job.assert_refused("no-model", model=str(job.folder / "no-model"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "line 1 has format version 2"),
        ('"answers": [', '"answers": [0.5, ', "line 2 is damaged"),
        ('"error": null', '"error": 3', "line 2 is damaged"),
        ('{"row": ', '{"row": 99', "line 2 is one too many"),
    ],
)
def test_a_damaged_journal_is_left_as_it_is(job, old, new, message):
    shutil.copytree(FIXTURE, job.folder, dirs_exist_ok=True)
    job.journal.write_text(job.journal.read_text().replace(old, new, 1))
    job.assert_refused(message, "--input-template", r"{text}\n")


def test_a_journal_of_version_1_resumes(job):
    """It has a wrong answer to row 1, an error for row 3, and the start of row 4."""
    shutil.copytree(FIXTURE, job.folder, dirs_exist_ok=True)
    assert job.run("--input-template", r"{text}\n") == 1
    assert "Resuming: 2 of 4 rows" in job.err
    first, second, third, fourth = job.rows()
    assert list(first.values()) == ["001", "It comes in red. It costs $11.", "green", "0.6491", "$11", ""]
    assert third["id"] == "003" and "nothing to ask about" in third["error"]
    assert second["hue"] in COLORS and fourth["hue"] in COLORS
    assert job.journaled()[:2] == [1, 3] and sorted(job.journaled()) == [1, 2, 3, 4]


def test_a_process_that_is_killed_loses_no_finished_row(job):
    """With made-up answers, which spare it the model. It kills itself, so the moment is certain."""
    script = """
import os, signal, sys
from serving.cli import main
from serving.table.answering import Answered
from serving.table.job import Job

def answers(self, questionnaire, sheet):
    for number in (4, 2):
        yield Answered(number, ["red", 0.5, f"${100 - number}", None])
    os.kill(os.getpid(), signal.SIGKILL)

Job._answers = answers
main(sys.argv[1:])
"""
    killed = subprocess.run([sys.executable, "-c", script, *job.arguments()], cwd=ROOT, capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert job.journaled() == [4, 2] and not job.output.exists()
    assert job.run() == 0 and job.column("hue_confidence")[1::2] == ["0.5", "0.5"]
    assert_complete(job)


@pytest.mark.slow
def test_a_process_that_is_killed_again_and_again_finishes_the_job(job):
    job.write(listings(600))
    command = [sys.executable, "-m", "serving", *job.arguments(), *LIMIT_FLAGS]
    for lines in (50, 200):
        with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and job.files().get("out.csv.journal", b"").count(b"\n") < lines:
                time.sleep(0.01)
            process.kill()
        assert process.returncode == -signal.SIGKILL and not job.output.exists()
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    assert_complete(job, 600)
