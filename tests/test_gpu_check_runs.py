"""How `make gpu-check` stops, saves and goes on, with measures that only pretend."""

import json
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from benchmarks.gpu import check, child, journal
from tests.gpu_fakes import COMMAND, STAGES


class Folder:
    def __init__(self, path):
        self.path, self.json = path, path / "report.json"

    def run(self, *flags):
        """The measures that began, in order."""
        (self.path / "log").write_text("")
        check.main(["--json", str(self.json), *flags], "tests.gpu_fakes")
        return list(self.processes())

    def processes(self):
        return dict(map(str.split, (self.path / "log").read_text().splitlines()))

    def fault(self, name, kind):
        (self.path / f"{name}.fault").write_text(kind)

    def figures(self):
        return json.loads(self.json.read_text())["figures"]

    def counts(self):
        return {name: len(rows) for name, rows in self.figures()["rows"].items()}

    def assert_nothing_is_left(self):
        scratch, *ids = (self.path / "hung").read_text().splitlines()
        wait_for(lambda: not any(map(is_running, map(int, ids))))
        assert not Path(scratch).exists()
        (self.path / "hung").unlink()


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for(condition):
    end = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.01)


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


@pytest.fixture
def clock(folder, monkeypatch):
    """It stands still, but when the check waits for a measure that hangs, it moves on by the time that was allowed."""
    clock, poll = SimpleNamespace(now=0.0), child.Connection.poll

    def poll_or_skip(connection, seconds):
        hung = folder.path / "hung"
        wait_for(lambda: poll(connection) or (hung.exists() and is_running(int(hung.read_text().split()[1]))))
        if poll(connection):
            return True
        clock.now += seconds
        return False

    monkeypatch.setattr(child.Connection, "poll", poll_or_skip)
    for module in (check, child):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_a_stage_shares_a_process_and_a_second_run_only_prints(folder, capsys):
    assert folder.run() == list(STAGES)
    processes = folder.processes()
    assert processes["steps"] == processes["sampling"] and len(set(processes.values())) == 3
    assert [row["verdict"] for row in folder.figures()["rows"]["scan"]] == ["reached", "MISSED"]
    capsys.readouterr()
    assert folder.run() == []
    assert "scan second" in (printed := capsys.readouterr().out) and "--fresh" in printed


def test_it_ends_in_time_and_goes_on_where_it_stopped(folder, clock, capsys):
    folder.fault("sampling", "hang")
    assert folder.run("--seconds", "100") == ["start", "steps", "sampling"]
    assert 90 < clock.now < 100
    folder.assert_nothing_is_left()
    assert folder.counts() == {"start": 2, "steps": 2, "sampling": 1}
    assert "Run the same command again for: sampling, scan." in capsys.readouterr().out

    folder.fault("sampling", "")
    assert folder.run("--seconds", "100") == ["sampling", "scan"]
    assert folder.counts() == dict.fromkeys(STAGES, 2)


def test_a_row_that_is_cut_off_twice_waits_for_the_others(folder, clock):
    folder.fault("steps", "hang")
    assert [folder.run("--seconds", "100") for _ in range(3)] == [
        ["start", "steps"],
        ["steps"],
        ["scan", "sampling", "steps"],
    ]


def test_a_row_that_hangs_fails_and_its_stage_waits(folder, clock):
    folder.fault("steps", "hang")
    with pytest.raises(SystemExit, match=r"`steps` failed. It did not end within 300 s"):
        folder.run()
    assert list(folder.processes()) == ["start", "steps", "scan", "sampling"]
    folder.assert_nothing_is_left()


@pytest.mark.parametrize(("kind", "reason"), [("crash", "ended with status 3"), ("raise", "ValueError: wrong")])
def test_a_failure_spares_the_other_rows_and_is_run_again_only_if_asked(folder, kind, reason):
    folder.fault("steps", kind)
    with pytest.raises(SystemExit, match=f"`steps` failed.*{reason}.*\n.*--retry"):
        folder.run()
    processes = folder.processes()
    assert list(processes) == list(STAGES) and processes["steps"] != processes["sampling"]
    assert folder.counts() == dict.fromkeys(STAGES, 2) | {"steps": 1}
    assert reason in folder.figures()["failures"]["steps"]

    folder.fault("steps", "")
    with pytest.raises(SystemExit, match=reason):
        folder.run()
    assert folder.run("--retry") == ["steps"]
    assert (folder.counts(), folder.figures()["failures"]) == (dict.fromkeys(STAGES, 2), {})


def test_a_check_that_is_killed_keeps_its_rows_and_leaves_nothing_behind(folder):
    folder.fault("steps", "hang")
    with subprocess.Popen([*COMMAND, "--json", folder.json], cwd=child.ROOT) as process:
        try:
            wait_for(lambda: (folder.path / "hung").exists() and folder.counts().get("steps"))
        finally:
            process.kill()
    folder.assert_nothing_is_left()
    folder.fault("steps", "")
    assert folder.run() == ["steps", "sampling", "scan"]


def test_a_save_that_breaks_off_leaves_the_one_before(folder, monkeypatch):
    folder.run("--measures", "start")
    before = folder.json.read_text()
    monkeypatch.setattr(journal.os, "fsync", lambda _: sys.exit("power cut"))
    with pytest.raises(SystemExit, match="power cut"):
        folder.run()
    assert folder.json.read_text() == before


@pytest.mark.parametrize("change", ["hardware", "settings", "environment", "source", "--fresh"])
def test_figures_of_other_conditions_are_moved_aside(folder, monkeypatch, capsys, change):
    folder.run("--measures", "start")
    before, taken = folder.json.read_text(), folder.path / "report.1.json"
    taken.write_text("another's")
    if change == "hardware":
        (folder.path / "card").write_text("H200")
    elif change == "environment":
        monkeypatch.setenv("XLA_ANYTHING", "1")
    elif change == "source":
        monkeypatch.setattr(journal, "ROOT", folder.path)
    flags = {"settings": ["--model", "9B"], "--fresh": ["--fresh"]}.get(change, [])
    assert folder.run("--measures", "start", *flags) == ["start"]
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("Starting afresh"))
    assert change in line and "report.2.json" in line
    assert ((folder.path / "report.2.json").read_text(), taken.read_text()) == (before, "another's")


def test_choosing_other_measures_adds_to_the_file(folder):
    assert [folder.run("--measures", *names) for names in (["scan"], ["start", "scan"])] == [["scan"], ["start"]]
    assert folder.counts() == {"scan": 2, "start": 2}


def test_the_digest_follows_the_code_and_the_tile_table(tmp_path):
    digests = [journal.source_digest(tmp_path)]
    for name, text in (("hybridlm/a.py", "1"), ("hybridlm/a.py", "2"), ("pallas_kernels/tiles.json", "[]")):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        digests.append(journal.source_digest(tmp_path))
    assert len(set(digests)) == 4


@pytest.mark.parametrize("content", [b"\xff notes", b"[]", b'{"hardware": "H100", "figures": {"decode": {}}}'])
def test_a_file_of_someone_else_is_left_alone(folder, content):
    folder.json.write_bytes(content)
    with pytest.raises(SystemExit, match="is not a report of this command"):
        folder.run("--fresh")
    assert folder.json.read_bytes() == content


def test_a_report_of_an_earlier_release_is_moved_aside(folder):
    old = json.dumps({"hardware": "H100", "figures": {"rows": {"scan": []}, "failures": {}, "seconds": 1.5}})
    folder.json.write_text(old)
    assert folder.run("--measures", "scan") == ["scan"]
    assert (folder.path / "report.1.json").read_text() == old


@pytest.mark.parametrize("seconds", ["0", "nan", "inf"])
def test_a_time_that_is_none_is_refused(capsys, seconds):
    with pytest.raises(SystemExit):
        check.parse(["--seconds", seconds])
    assert "--seconds must be above 0" in capsys.readouterr().err


def test_the_command_itself_imports_no_jax():
    program = "import sys, benchmarks.gpu.check; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], cwd=child.ROOT, check=True)
