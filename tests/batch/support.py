"""A job that runs `hybridlm run-batch` in this process, and lines for it."""

import json
from pathlib import Path

from openai.types import Completion, Decision
from openai.types.chat import ChatCompletion

from hybridlm.loading.model_files import DEMO_FOLDER
from serving.batch.input import Line, read_entry
from serving.cli import main

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
EXAMPLE = json.loads((DEMO_FOLDER / "example.json").read_text())
SIZES = {
    "max_model_len": 512,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 256,
    "kv_cache_tokens": 2048,
    "num_snapshot_slots": 4,
}
MARKER = "<|mamba_checkpoint|>"
KETTLE = "Product: kettle\nColor: red\nMaterial: steel\nPrice: $35\n"
COLOR = f"{KETTLE}Question: What is the color?\nAnswer:"
NO_THINKING = {"enable_thinking": False}


class Job:
    def __init__(self, folder, capsys):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.num_starts = 0
        self._capsys = capsys

    def write(self, lines):
        texts = (line if isinstance(line, str) else json.dumps(line, ensure_ascii=False) for line in lines)
        self.input.write_bytes("".join(f"{text}\n" for text in texts).encode(errors="surrogateescape"))

    def run(self, *flags, model="demo"):
        status = main(["run-batch", model, "-i", str(self.input), "-o", str(self.output), *flags])
        self.out, self.err = self._capsys.readouterr()
        return status

    def rows(self):
        """By line number, after the checks that hold for every output."""
        rows = [json.loads(text) for text in self.output.read_text("ascii").splitlines()]
        for row in rows:
            json.dumps(row, ensure_ascii=False, allow_nan=False).encode()
            if row["error"] is None:
                body = row["response"]["body"]
                if "answers" in body:
                    Decision.model_validate(body, strict=True)
                    continue
                kind = ChatCompletion if body["object"] == "chat.completion" else Completion
                usage = kind.model_validate(body, strict=True).usage
                assert 0 <= usage.prompt_tokens_details.cached_tokens < usage.prompt_tokens
                assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
        by_line = {row["hybridlm"]["line"]: row for row in rows}
        assert len(by_line) == len({row["id"] for row in rows}) == len(rows)
        return by_line

    def bodies(self):
        return {row["custom_id"]: row["response"]["body"] for row in self.rows().values() if row["error"] is None}

    def choices(self):
        return {custom_id: body["choices"] for custom_id, body in self.bodies().items()}

    def assert_refused(self, message, *flags, **keywords):
        """In one line, before the model loads, and with the output as it was."""
        before, num_starts = self.output.exists() and self.output.read_bytes(), self.num_starts
        assert self.run(*flags, **keywords) == 2
        assert message in self.err and self.err.count("\n") == 1
        assert (self.output.exists() and self.output.read_bytes(), self.num_starts) == (before, num_starts)


def completion(custom_id, prompt=COLOR, **body):
    body = {"model": "demo", "prompt": prompt, "temperature": 0, **body}
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": body}


def chat(custom_id, content=f"{KETTLE}What is the color?", **body):
    body = {"model": "demo", "messages": [{"role": "user", "content": content}], "temperature": 0, **body}
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}


def sampled(count):
    """Equal but for their ids, and with no seed."""
    return [completion(f"r{index}", "Product:", temperature=3, max_tokens=3) for index in range(count)]


def read(line):
    return read_entry(Line(1, 0, json.dumps(line))).content
