"""`python -m parallel_device COMMAND`."""

import argparse
import importlib
import sys

from pdev_core.base.errors import Error

# Each module has `add_arguments(parser)` and `main(arguments)`.
_COMMANDS = {
    "inspect": ("parallel_device._checkpoints.listing", "list what a checkpoint holds"),
    "serve": ("parallel_device._cluster.serve", "be a cluster's worker, under mpiexec or srun"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m parallel_device")
    commands = parser.add_subparsers(required=True)
    for name, (module_name, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if sys.argv[1:2] == [name]:  # the others may need libraries that are not installed
            module = importlib.import_module(module_name)
            module.add_arguments(command)
            command.set_defaults(main=module.main)
    arguments = parser.parse_args()
    try:
        arguments.main(arguments)
    except Error as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
