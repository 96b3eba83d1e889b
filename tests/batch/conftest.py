"""All jobs share one engine, with small pools, on the embedded model."""

import pytest

from hybridlm.engine.startup import start
from hybridlm.options import Options
from tests.batch.support import SIZES, Job


@pytest.fixture(scope="package")
def engine():
    return start(Options(model="demo", enforce_eager=True, **SIZES))


@pytest.fixture
def job(engine, tmp_path, capsys, monkeypatch):
    job = Job(tmp_path, capsys)

    def shared_start(options):
        job.num_starts += 1
        engine.step()  # reports what an earlier job aborted
        engine.reset_prefix_cache()
        return engine

    monkeypatch.setattr("serving.batch.job.start", shared_start)
    yield job
    stats = engine.stats()
    assert stats.running_sequences == stats.waiting_sequences == 0
