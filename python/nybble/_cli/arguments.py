"""The arguments of the commands that run a model."""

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
        return name if name == "checkpoint" else _core.ActivationOptions(name).mode
    except _core.Error as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def parser() -> argparse.ArgumentParser:
    program = _Parser("nybble")
    commands = program.add_subparsers(dest="command")

    def add(name: str, description: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, description=description, allow_abbrev=False)
        command.add_argument("source", metavar="MODEL", help="A folder, a file or a hub name")
        command.add_argument("--revision", help="A branch, tag or commit of a hub model")
        command.add_argument(
            "--device",
            choices=("auto", "cpu", "cuda"),
            default="auto",
            help="auto takes a GPU if there is one",
        )
        return command

    generate = add("generate", "Answer a prompt")
    generate.add_argument("prompt", metavar="PROMPT")
    generate.add_argument(
        "--max-new-tokens",
        type=_at_least(1),
        default=128,
        metavar="N",
        help="The answer's length (%(default)s)",
    )
    generate.add_argument(
        "--raw", action="store_true", help="Continue the prompt as it is, without the chat template"
    )

    evaluate = add("eval", "Measure what a model has lost")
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
    evaluate.add_argument(
        "--activations",
        type=_activations,
        default="auto",
        metavar="MODE",
        help="A mode of activations, or checkpoint",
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
