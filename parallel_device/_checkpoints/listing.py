"""`python -m parallel_device inspect PATH`."""

import argparse

from parallel_device._checkpoints.reader import CheckpointReader
from pdev_core.base.arrays import Shape
from pdev_core.base.texts import table_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="a checkpoint's folder or URL, or a TensorFlow prefix")


def _key_text(key: object) -> str:
    """Quoted where it could be mistaken, or would send a terminal its control characters."""
    is_plain = isinstance(key, str) and key.isprintable() and key.strip() == key != ""
    return str(key) if is_plain and not str(key).lstrip("-").isdigit() else repr(key)


def _shapes_text(shapes: tuple[Shape, ...], per_device: bool) -> str:
    if per_device and len(set(shapes)) == 1:
        return f"{len(shapes)} x {shapes[0]}"
    return " | ".join(map(str, shapes))


def main(arguments: argparse.Namespace) -> None:
    rows = [("key", "shape", "dtype", "kind")]
    for key, entry in CheckpointReader(arguments.path)._entries.items():
        shapes = _shapes_text(entry.shapes, entry.kind.startswith("per-device"))
        rows.append((_key_text(key), shapes, entry.dtype_name, entry.kind))
    print(table_text(rows))
