"""The `hybridlm` command."""

import os
import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Sequence
from pathlib import Path

from hybridlm import LLM, SamplingParams
from hybridlm.engine import Options, convert_model
from serving.batch import DEFAULT_WINDOW
from serving.cli.chat import run_chat
from serving.cli.demo import run_demo
from serving.cli.flags import add_engine_flags, add_sampling_flags, engine_options, sampling_params
from serving.cli.images import add_image_flag, check_files, prompt_with_images
from serving.grpc.settings import Settings, add_server_flags

_MODEL_HELP = "a hub id such as Qwen/Qwen3.5-0.8B, a folder, or demo"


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
    demo = commands.add_parser("demo", help="ask the embedded model 20 questions, with sharing and without")
    demo.set_defaults(run=_demo, model="demo")
    generate = commands.add_parser("generate", help="complete one or more prompts")
    generate.set_defaults(run=_generate)
    chat = commands.add_parser("chat", help="chat in the terminal")
    chat.set_defaults(run=_chat)
    for command in (generate, chat):
        command.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
        add_sampling_flags(command)
    generate.add_argument("prompts", metavar="PROMPT", nargs="+")
    add_image_flag(generate, "an image for every prompt; repeatable")
    add_image_flag(chat, "an image for the first message; repeatable")
    chat.add_argument("--system-prompt", metavar="TEXT")
    chat.add_argument("--thinking", action=BooleanOptionalAction, default=False, help="let the model think first")
    batch = commands.add_parser("run-batch", help="answer a file of requests in OpenAI's batch format")
    batch.set_defaults(run=_run_batch)
    batch.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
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
    for command in (demo, generate, chat, batch):
        add_engine_flags(command)
        command.set_defaults(enforce_eager=True)  # one run needs few of the programs
    serve = commands.add_parser("serve", help="serve the model over gRPC, and over OpenAI's API with --http-port")
    serve.set_defaults(run=_serve)
    serve.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    add_server_flags(serve)
    add_engine_flags(serve)
    convert = commands.add_parser("convert", help="write the model as an Orbax checkpoint, for any parallel size")
    convert.set_defaults(run=_convert)
    convert.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    convert.add_argument("destination", metavar="DIR", help="a new folder")
    convert.add_argument(
        "--dtype", default="auto", help="bfloat16 or float32; default: as stored, with bfloat16 for FP8"
    )
    add_engine_flags(convert, only=("revision", "download_dir", "hf_overrides", "limit_mm_per_prompt"))
    return parser


def _demo(arguments: Namespace) -> int:
    run_demo(LLM(**engine_options(arguments)))
    return 0


def _generate(arguments: Namespace) -> int:
    llm, params = _load(arguments)
    prompts = [prompt_with_images(text, arguments.images) for text in arguments.prompts]
    results = llm.generate(prompts, params, use_tqdm=sys.stderr.isatty())
    for result in results:
        print(result.outputs[0].text)
    return any(result.outputs[0].finish_reason == "error" for result in results)


def _chat(arguments: Namespace) -> int:
    llm, params = _load(arguments)
    run_chat(llm, params, arguments.system_prompt, arguments.images, thinking=arguments.thinking)
    return 0


def _load(arguments: Namespace) -> tuple[LLM, SamplingParams]:
    """Bad flags are refused before the model is loaded, which may take minutes."""
    sampling_params(arguments)
    check_files(arguments.images)
    llm = LLM(**engine_options(arguments))
    # `get_default_sampling_params` cannot tell a temperature of 1 that the model asks for from none.
    return llm, sampling_params(arguments, llm._sampling_defaults)


def _run_batch(arguments: Namespace) -> int:
    from serving.batch.job import run_batch  # the other commands run without POSIX file locks

    options = Options.from_keywords(engine_options(arguments))
    summary = run_batch(options, arguments.input_file, arguments.output_file, arguments.window)
    print(summary)
    return summary.num_failed > 0


def _convert(arguments: Namespace) -> int:
    convert_model(Options.from_keywords(engine_options(arguments)), arguments.destination)
    print(f"Wrote {arguments.destination}. Give it as the model, to LLM or to any command.")
    return 0


def _serve(arguments: Namespace) -> int:
    from serving.grpc.main import serve  # the other commands run without gRPC

    serve(Options.from_keywords(engine_options(arguments)), Settings.from_flags(arguments))
