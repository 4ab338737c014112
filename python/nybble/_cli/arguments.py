"""The arguments of the commands that only the Python package has."""

import argparse
from collections.abc import Callable
from typing import NoReturn

from nybble import _core


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(_core.printable(message))


def _at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not least <= int(text) <= 1 << 30:
            raise argparse.ArgumentTypeError(f"expected {least} to {1 << 30}, found {text}")
        return int(text)

    return count


def _activations(name: str) -> str:
    try:
        return "checkpoint" if name.lower() == "checkpoint" else _core.ActivationOptions(name).mode
    except _core.Error as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _between(least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= float(text) <= most:
            raise argparse.ArgumentTypeError(f"expected {least:g} to {most:g}, found {text}")
        return float(text)

    return number


def _add_answering(command: argparse.ArgumentParser, max_new_tokens: int, by_default: str) -> None:
    command.add_argument("--system", metavar="TEXT", help="The system prompt")
    command.add_argument(
        "--image",
        dest="images",
        action="append",
        default=[],
        metavar="FILE",
        help="An image for the first message; repeatable",
    )
    command.add_argument(
        "--max-new-tokens",
        type=_at_least(1),
        default=max_new_tokens,
        metavar="N",
        help="The most tokens in an answer (%(default)s)",
    )
    command.add_argument(
        "--kv-cache-dtype",
        choices=["auto", "fp8"],
        default="auto",
        help="fp8 halves the cache, and speeds up long contexts (%(default)s)",
    )
    sampling = command.add_argument_group("sampling", f"Without any of the first four, {by_default}.")
    for option, kind, name, meaning in (
        ("--temperature", _between(0, 100), "T", "0 always takes the likeliest token"),
        ("--top-k", _at_least(0), "K", "Draw from the K likeliest tokens; 0 is all"),
        ("--top-p", _between(0, 1), "P", "Draw from the likeliest tokens that add up to P"),
        ("--min-p", _between(0, 1), "P", "Leave out tokens under P times the likeliest"),
        (
            "--repetition-penalty",
            _between(0.01, 100),
            "X",
            "Above 1, tokens that have occurred are less likely",
        ),
        ("--seed", _at_least(0), "N", "The same seed gives the same answers"),
    ):
        sampling.add_argument(option, type=kind, metavar=name, help=meaning)
    drafts = command.add_argument_group(
        "speculation", "Drafts of the next tokens make answers faster, and do not change them."
    ).add_mutually_exclusive_group()
    drafts.add_argument(
        "--prompt-lookup", action="store_true", help="Draft from the conversation, for edits and quotations"
    )
    drafts.add_argument(
        "--assistant", metavar="MODEL", help="Draft with a smaller model of the same vocabulary"
    )
    drafts.add_argument(
        "--mtp", action="store_true", help="Draft with the checkpoint's own multi-token-prediction block"
    )


def parser() -> argparse.ArgumentParser:
    program = _Parser("nybble")
    commands = program.add_subparsers(dest="command")

    def add_command(name: str, description: str, *examples: str) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name,
            description=description,
            epilog="examples:\n" + "\n".join(f"  nybble {name} {example}" for example in examples),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        command.add_argument("source", metavar="MODEL", help="A folder, a file or a hub name")
        command.add_argument("--revision", help="A branch, tag or commit of a hub model")
        command.add_argument(
            "--trust-remote-code", action="store_true", help="Run the Python code that a model brings along"
        )
        return command

    def add(name: str, description: str, *examples: str) -> argparse.ArgumentParser:
        command = add_command(name, description, *examples)
        command.add_argument(
            "--device",
            choices=("auto", "cpu", "cuda"),
            default="auto",
            help="auto takes a GPU if there is one",
        )
        command.add_argument(
            "--activations",
            type=_activations,
            default="auto",
            metavar="MODE",
            help="auto keeps 16 bits; checkpoint does as the files ask; or fp8, nvfp4, int8 and others",
        )
        return command

    generate = add(
        "generate",
        "Answer a prompt",
        'smol-nvfp4 "What is the capital of France?"',
        'smol-nvfp4 "Once upon a time" --raw --temperature 0.8',
        'smol-nvfp4 "Correct the spelling: $(cat letter.txt)" --prompt-lookup',
    )
    generate.add_argument("prompt", metavar="PROMPT")
    generate.add_argument(
        "--raw", action="store_true", help="Continue the prompt as it is, without the chat template"
    )
    _add_answering(generate, 128, "the likeliest token is taken")

    chat = add(
        "chat",
        "Hold a conversation in the terminal, or answer each line of standard input",
        'smol-nvfp4 --system "Answer in one sentence."',
        "smol-nvfp4 --temperature 0 < questions.txt",
    )
    _add_answering(chat, 2048, "the model's own settings apply")

    gguf = add_command(
        "gguf",
        "Write an NVFP4 or MXFP4 checkpoint for llama.cpp, through its converter",
        "smol-nvfp4 smol-nvfp4.gguf --llama-cpp ~/llama.cpp",
    )
    gguf.add_argument("destination", metavar="FILE", help="The new .gguf file")
    gguf.add_argument("--llama-cpp", required=True, metavar="FOLDER", help="A checkout of llama.cpp")
    gguf.add_argument("--overwrite", action="store_true", help="Replace a GGUF file that is there")

    evaluate = add(
        "eval",
        "Measure what a model has lost",
        "smol-nvfp4 --against HuggingFaceTB/SmolLM2-135M-Instruct --tokens 1024 --context 64",
    )
    evaluate.add_argument(
        "--against", required=True, metavar="ORIGINAL", help="The model that it was made from"
    )
    evaluate.add_argument("--against-revision", metavar="REVISION", help="As --revision, for the original")
    evaluate.add_argument(
        "--text",
        metavar="FILE",
        help="A text, JSON Lines, JSON or Parquet file; by default the original samples a text",
    )
    evaluate.add_argument(
        "--tokens", type=_at_least(2), default=8192, metavar="N", help="How much of the text (%(default)s)"
    )
    evaluate.add_argument(
        "--context", type=_at_least(2), default=512, metavar="N", help="Tokens in a window (%(default)s)"
    )
    evaluate.add_argument(
        "--seed",
        type=_at_least(0),
        default=1,
        metavar="N",
        help="For sampling, and for the order of records (%(default)s; calibration's is 0)",
    )
    evaluate.add_argument("--json", dest="as_json", action="store_true", help="Print JSON")
    layers = evaluate.add_mutually_exclusive_group()
    layers.add_argument(
        "--no-layers", dest="by_layer", action="store_false", help="Only the totals, with no backward passes"
    )
    layers.add_argument(
        "--plot", dest="picture", metavar="FILE", help="Draw the layers' shares in this .svg, .png or .pdf"
    )
    return program
