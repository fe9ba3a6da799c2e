"""The `precision-plugin` command. Each subcommand imports what it needs, since `run` must not import torch."""

import argparse
import sys
from collections.abc import Sequence


def _parameter_count(text: str) -> float:
    from precision_plugin._extras.memory import parameter_count

    return parameter_count(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="precision-plugin", description="Mixed precision for PyTorch Lightning.")
    commands = parser.add_subparsers(dest="name", required=True)
    doctor = commands.add_parser("doctor", help="show versions and back ends, and find the fastest precision here")
    doctor.add_argument(
        "parameters", nargs="?", type=_parameter_count, help="a count such as 1.5B, to see each setting's memory"
    )
    inspect = commands.add_parser("inspect", help="show a checkpoint's precision, scales and non-finite tensors")
    inspect.add_argument("file")
    convert = commands.add_parser("convert", help="turn a compact checkpoint into a portable one")
    convert.add_argument("file")
    convert.add_argument("target", help="the file to write")
    for command in (inspect, convert):
        command.add_argument(
            "--trust",
            action="store_true",
            help="open a file that weights_only=True refuses. That can run any code that the file holds",
        )
    run = commands.add_parser(
        "run",
        help="run a command, and give the plugin to each Trainer, Fabric or Accelerator that it builds",
        usage="%(prog)s [--precision P] [--set NAME=VALUE ...] -- COMMAND",
    )
    run.add_argument(
        "--precision",
        metavar="P",
        help="such as bf16-mixed, bf16-true or auto. The default is the program's if that has 16 bits, else 16-mixed",
    )
    run.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an argument of AmpPrecision, such as state_bits=8 or keep_float32=head,blocks.0. Repeat it for more",
    )
    run.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="such as: python train.py")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parsed = _parser().parse_args(arguments)
    try:
        if parsed.name == "run":
            from precision_plugin._enable.command import run

            return run(parsed.precision, parsed.set, parsed.command[parsed.command[:1] == ["--"] :])
        from precision_plugin._extras import doctor, inspection

        if parsed.name == "doctor":
            doctor.doctor(parsed.parameters)
        elif parsed.name == "inspect":
            inspection.inspect(parsed.file, parsed.trust)
        else:
            inspection.convert(parsed.file, parsed.target, parsed.trust)
    except ValueError as error:
        subject = f"cannot {parsed.name} {parsed.file!r}: " if "file" in parsed else ""
        print(f"precision-plugin: {subject}{error}", file=sys.stderr)
        return 1
    return 0
