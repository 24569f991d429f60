"""The `jdnn` command. Each subcommand is a module that declares its arguments, makes a report and renders it."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from typing import NoReturn

import jdnn
from jdnn.cli import bench, check, info, layout

_COMMANDS = {"info": info, "check": check, "layout": layout, "bench": bench}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see `{self.prog} --help`)")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status: 2 for bad arguments, 1 for a failure."""
    parser = _Parser(prog="jdnn", description=jdnn.__doc__)
    parser.add_argument("--version", action="version", version=f"jdnn {jdnn.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="{info,check,layout,bench}")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print one JSON object instead of text")
    try:
        args = parser.parse_args(argv)
        report = _COMMANDS[args.command].report(args)
    except (ValueError, TypeError, IndexError, NotImplementedError) as error:
        return _fail(error, 2)
    except (RuntimeError, MemoryError) as error:
        return _fail(error, 1)
    print(json.dumps(report, indent=2) if args.json else _COMMANDS[args.command].render(report))
    return 0 if report.get("passed", True) else 1


def _fail(error: Exception, status: int) -> int:
    print("jdnn: error:", *(str(error) or type(error).__name__).split(), file=sys.stderr)
    return status
