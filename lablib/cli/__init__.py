"""The `lablib` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import os
import sys
from collections.abc import Sequence

from ..runtime.errors import DeadlockError, RankError
from . import bench, doctor, fetch, generate, grade, lab

_COMMANDS = {
    "lab": lab,
    "fetch": fetch,
    "doctor": doctor,
    "grade": grade,
    "generate": generate,
    "bench": bench,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("lablib", description="Learn model parallelism on live ranks.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=module.__doc__))
    argv = list(sys.argv[1:] if argv is None else argv)
    args = parser.parse_args(argv, argparse.Namespace(argv=argv))
    try:
        return _COMMANDS[args.command].run(args) or 0
    except BrokenPipeError:  # as in `lablib generate | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, RankError, DeadlockError) as error:
        print(f"lablib {args.command}: {error}", file=sys.stderr)
        return 2 if isinstance(error, ValueError) else 1
    except KeyboardInterrupt:
        return 130
