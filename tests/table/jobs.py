"""A job that runs `hybridlm ask` in this process, and tables and questions for it."""

import csv
import json
import resource
from contextlib import contextmanager
from pathlib import Path

from serving.cli import main

ROOT = Path(__file__).parents[2]
COLORS = ("red", "blue", "green", "black")
COLOR = {
    "type": "choice",
    "name": "hue",
    "instructions": "What is the color?",
    "choices": [{"value": color} for color in COLORS],
}
PRICE = {"type": "extract", "name": "cost", "instructions": "What is the price?"}
IS_RED = {"type": "predicate", "name": "is_red", "instructions": "Is it red?"}
SIZE = {
    "type": "score",
    "name": "bulk",
    "instructions": "What is the size?",
    "levels": [{"label": "tiny"}, {"label": "small"}, {"label": "large"}],
}
HEADER = ("product", "color", "price")


def listings(count):
    """Their prices tell up to 95 of them apart."""
    return [(("lamp", "kettle", "desk")[i % 3], COLORS[i % 4], f"${99 - i % 95}") for i in range(count)]


@contextmanager
def disk_of(num_bytes):
    """No file can grow beyond this size."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (num_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


class AskJob:
    def __init__(self, folder, capsys):
        self.folder = folder
        self.input, self.output, self.questions = folder / "in.csv", folder / "out.csv", folder / "questions.json"
        self.journal = folder / "out.csv.journal"
        self.num_starts = 0
        self._capsys = capsys
        self.write(listings(4))
        self.ask(COLOR, PRICE)

    def write(self, rows, header=HEADER):
        with self.input.open("w", newline="") as file:
            csv.writer(file).writerows([header, *rows])

    def ask(self, *questions):
        self.questions.write_text(json.dumps(questions))

    def arguments(self, model="demo"):
        return ["ask", model, "-i", str(self.input), "-o", str(self.output), "--questions", str(self.questions)]

    def run(self, *flags, model="demo"):
        status = main([*self.arguments(model), *flags])
        self.out, self.err = self._capsys.readouterr()
        return status

    def rows(self):
        with self.output.open(newline="", encoding="utf-8-sig") as file:
            return list(csv.DictReader(file))

    def column(self, name):
        return [row[name] for row in self.rows()]

    def journaled(self):
        """The rows' numbers, in the order in which they finished."""
        return [line["row"] for line in map(json.loads, self.journal.read_text().splitlines()) if "row" in line]

    def files(self):
        return {path.name: path.read_bytes() for path in self.folder.iterdir() if path.is_file()}

    def restore(self, files):
        for name in self.files():
            (self.folder / name).unlink()
        for name, content in files.items():
            (self.folder / name).write_bytes(content)

    def assert_refused(self, message, *flags, starts=0, **keywords):
        """In one line, before the model loads, and with every file as it was."""
        before, num_starts = self.files(), self.num_starts
        assert self.run(*flags, **keywords) == 2
        assert message in self.err and self.err.count("\n") == 1, self.err
        assert (self.files(), self.num_starts - num_starts) == (before, starts)
