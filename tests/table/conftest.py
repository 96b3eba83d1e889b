"""All jobs share the process's one engine on the embedded model."""

import pytest

from tests.demo import demo_llm
from tests.table.jobs import AskJob


@pytest.fixture
def engine():
    engine = demo_llm()._core
    yield engine
    engine.step()  # reports what was aborted
    stats = engine.stats()
    assert stats.running_sequences == stats.waiting_sequences == 0


@pytest.fixture
def job(engine, tmp_path, capsys, monkeypatch):
    job = AskJob(tmp_path, capsys)
    job.engine = engine

    def shared_start(options):
        job.num_starts += 1
        job.options = options
        job.engine.step()
        job.engine.reset_prefix_cache()
        return job.engine

    monkeypatch.setattr("serving.table.job.start", shared_start)
    return job
