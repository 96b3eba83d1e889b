"""The first pass over the input. It needs no model, so what is wrong with a file shows within seconds."""

import hashlib
from dataclasses import dataclass

from hybridlm.engine import describe
from serving.batch.entry import read_entry
from serving.batch.envelope import BadLine
from serving.batch.ledger import Ledger
from serving.batch.lines import InputFile


@dataclass(frozen=True)
class Survey:
    num_lines: int
    digest: str
    """Of the lines and their numbers, whatever the encoding and the line ends. Part of the stored format."""
    notes: list[str]


def survey(source: InputFile, ledger: Ledger, model: str) -> Survey:
    """Enters every line in the ledger. A file that is not JSONL of requests at all is a ValueError."""
    digest = hashlib.sha256()
    num_lines = num_bad = 0
    first_fault = other_model = ""
    opens_array = ends_array = any_in_format = False
    for line in source:
        digest.update(f"{line.number} {line.text or ''}\n".encode(errors="surrogatepass"))
        entry = read_entry(line)
        place = ledger.add(line.number, line.position, entry.custom_id)
        fault = duplicate(entry.custom_id, place.duplicate_of) if place.duplicate_of else entry.content
        if isinstance(fault, Exception):
            num_bad += 1
            first_fault = first_fault or f"Line {line.number}: {fault}"
        if not other_model and entry.model not in (None, model):
            other_model = f"Line {line.number} names the model {describe(entry.model)}. Every line runs on {model}."
        opens_array |= not num_lines and (line.text or "").startswith("[")
        ends_array = (line.text or "").endswith("]")
        any_in_format |= entry.in_format
        num_lines += 1

    if not num_lines:
        raise ValueError(f"{source.path} is empty.")
    # Of an array that has an item on each line, only the last one reads as a request: the others end in a comma.
    if opens_array and ends_array and num_lines - num_bad <= 1:
        raise ValueError(
            f"{source.path} is a JSON array, not JSONL. Put one request on each line, as jq -c '.[]' does."
        )
    if not any_in_format:
        raise ValueError(
            f"{source.path} has no line that is a JSON object with custom_id, method, url and body. {first_fault}"
        )
    bad = f"Bad lines, which become error rows: {num_bad:,} of {num_lines:,}. {first_fault}" if num_bad else ""
    return Survey(num_lines, digest.hexdigest()[:32], [note for note in (bad, other_model) if note])


def duplicate(custom_id: str | None, first_line: int) -> BadLine:
    return BadLine("duplicate_custom_id", f"Its custom_id {describe(custom_id)} is that of line {first_line}.")
