"""The `hybridlm` command."""

import os
import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hybridlm import LLM, SamplingParams
from hybridlm.engine import Options, convert_model
from serving.batch import DEFAULT_WINDOW
from serving.cli.chat import run_chat
from serving.cli.demo import run_demo
from serving.cli.flags import add_engine_flags, add_sampling_flags, engine_options, sampling_params
from serving.server.settings import Settings, add_server_flags

_IMAGE_PAD = "<|image_pad|>"


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 if a request failed, 2 for bad input, 130 after Ctrl-C."""
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except ValueError as error:
        print(f"hybridlm: error: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it once more on the way out
        return 141
    except KeyboardInterrupt:
        return 130


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="hybridlm", description="Run hybrid language models, computing shared prefixes once.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, run: Callable[[Namespace], int], help: str) -> ArgumentParser:
        command = commands.add_parser(name, help=help)
        command.set_defaults(run=run)
        command.add_argument("model", metavar="MODEL", help="a hub id such as Qwen/Qwen3.5-0.8B, a folder, or demo")
        return command

    demo = commands.add_parser("demo", help="ask the embedded model 20 questions, with sharing and without")
    demo.set_defaults(run=_demo, model="demo")
    generate = add_command("generate", _generate, "complete one or more prompts")
    generate.add_argument("prompts", metavar="PROMPT", nargs="+")
    chat = add_command("chat", _chat, "chat in the terminal")
    for command, target in ((generate, "every prompt"), (chat, "the first message")):
        add_sampling_flags(command)
        help = f"an image for {target}; repeatable"
        command.add_argument("--image", dest="images", action="append", default=[], metavar="FILE", help=help)
    chat.add_argument("--system-prompt", metavar="TEXT")
    chat.add_argument("--thinking", action=BooleanOptionalAction, default=False, help="let the model think first")
    batch = add_command("run-batch", _run_batch, "answer a file of requests in OpenAI's batch format")
    batch.add_argument("-i", "--input-file", type=Path, required=True, metavar="IN.jsonl", help="one request a line")
    batch.add_argument(
        "-o", "--output-file", type=Path, required=True, metavar="OUT.jsonl", help="a new file, or this job's to resume"
    )
    batch.add_argument(
        "--window",
        type=int,
        default=DEFAULT_WINDOW,
        metavar="LINES",
        help="how many lines are sorted by prefix at a time; default: %(default)s",
    )
    ask = add_command("ask", _ask, "ask the same questions about every row of a table")
    _add_ask_flags(ask)
    for command in (demo, generate, chat, batch, ask):
        add_engine_flags(command)
        command.set_defaults(enforce_eager=True)  # one run needs few of the programs
    serve = add_command("serve", _serve, "serve the model over gRPC, and over OpenAI's API with --http-port")
    add_server_flags(serve)
    add_engine_flags(serve)
    convert = add_command("convert", _convert, "write the weights in Orbax's format, for any parallel size")
    convert.add_argument("destination", metavar="DIR", help="a new folder")
    convert.add_argument(
        "--dtype", default="auto", help="bfloat16 or float32; it widens quantized weights. Default: as stored"
    )
    add_engine_flags(convert, only=("quantization", "revision", "download_dir", "hf_overrides", "limit_mm_per_prompt"))
    return parser


def _add_ask_flags(ask: ArgumentParser) -> None:
    for names, metavar, help in (
        (("-i", "--input-file"), "TABLE", "CSV, TSV, JSON Lines, Parquet or xlsx"),
        (("-o", "--output-file"), "TABLE", "CSV, TSV, JSON Lines or Parquet: a new file, or this job's to resume"),
        (("--questions",), "FILE.json", "a list of named questions: predicate, choice, score or extract"),
    ):
        ask.add_argument(*names, type=Path, required=True, metavar=metavar, help=help)
    ask.add_argument(
        "--input-template",
        metavar="TEXT",
        help=r'what the model reads of a row, such as "{title}\n{body}"; default: each column as "Name: value"',
    )
    ask.add_argument("--image-column", metavar="NAME", help="the column of photos: paths, from the table's folder")
    ask.add_argument("--ray", metavar="ADDRESS", help="run on this Ray cluster; local starts one on this machine")


def _demo(arguments: Namespace) -> int:
    run_demo(LLM(**engine_options(arguments)))
    return 0


def _generate(arguments: Namespace) -> int:
    llm, params = _load(arguments)
    prompts = [_with_images(text, arguments.images) for text in arguments.prompts]
    results = llm.generate(prompts, params, use_tqdm=sys.stderr.isatty())
    for result in results:
        print(result.outputs[0].text)
    return any(result.outputs[0].finish_reason == "error" for result in results)


def _with_images(text: str, paths: list[str]) -> str | dict[str, Any]:
    """The images go to the prompt's placeholders, or before its text if it has none."""
    if not paths:
        return text
    placeholders = "" if _IMAGE_PAD in text else f"<|vision_start|>{_IMAGE_PAD}<|vision_end|>" * len(paths)
    return {"prompt": placeholders + text, "multi_modal_data": {"image": paths}}


def _chat(arguments: Namespace) -> int:
    llm, params = _load(arguments)
    run_chat(llm, params, arguments.system_prompt, arguments.images, thinking=arguments.thinking)
    return 0


def _load(arguments: Namespace) -> tuple[LLM, SamplingParams]:
    """Bad flags are refused before the model is loaded, which may take minutes."""
    sampling_params(arguments)
    for path in arguments.images:
        if not os.path.isfile(os.path.expanduser(path)):
            raise ValueError(f"There is no file {path!r}. --image takes the path of an image file.")
    llm = LLM(**engine_options(arguments))
    # `get_default_sampling_params` cannot tell a temperature of 1 that the model asks for from none.
    return llm, sampling_params(arguments, llm.model_info.sampling_defaults)


def _run_batch(arguments: Namespace) -> int:
    from serving.batch.job import run_batch  # the other commands run without POSIX file locks

    options = Options.from_keywords(engine_options(arguments))
    summary = run_batch(options, arguments.input_file, arguments.output_file, arguments.window)
    print(summary)
    return summary.num_failed > 0


def _ask(arguments: Namespace) -> int:
    from serving.table.job import Job  # the other commands run without POSIX file locks

    job = Job(
        Options.from_keywords(engine_options(arguments)),
        arguments.input_file,
        arguments.output_file,
        arguments.questions,
        input_template=arguments.input_template,
        image_column=arguments.image_column,
        ray=arguments.ray,
    )
    outcome = job.run()
    print(outcome)
    return outcome.summary.num_failed > 0


def _convert(arguments: Namespace) -> int:
    convert_model(Options.from_keywords(engine_options(arguments)), arguments.destination)
    print(f"Wrote {arguments.destination}. Give it as the model, to LLM or to any command.")
    return 0


def _serve(arguments: Namespace) -> int:
    from serving.server.lifecycle import serve  # the other commands run without gRPC

    serve(Options.from_keywords(engine_options(arguments)), Settings.from_flags(arguments))
