"""The public names and signatures, which every later release must keep.

To add to them, run `python tests/api/test_public_api.py > tests/api/public_api.txt`.
"""

import inspect
from pathlib import Path

import pytest

import parallel_device as pdev

MADE_BY_THE_LIBRARY = {
    "Cluster",
    "Generator",
    "GlobalArray",
    "Graph",
    "Handle",
    "Profile",
    "Tensor",
}


def is_own(member):
    return str(getattr(member, "__module__", "")).startswith(("parallel_device", "pdev_"))


def signature(function):
    try:
        found = inspect.signature(function)
    except ValueError:  # a builtin type
        return ""
    parameters = [
        p.replace(annotation=p.empty, default=p.default if is_plain(p.default) else ...)
        for p in found.parameters.values()
    ]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def is_plain(default):
    return default is inspect.Parameter.empty or type(default) in (
        int,
        float,
        bool,
        str,
        type(None),
    )


def lines(owner, prefix):
    """What comes from NumPy has NumPy's signature, which its versions may change."""
    listed = getattr(owner, "__all__", None) if owner is not pdev else None
    for name in sorted(name for name in listed or dir(owner) if not name.startswith("_")):
        member = getattr(owner, name)
        if name == "numpy" and owner is pdev:  # It has NumPy's names, whichever those are.
            yield name
        elif inspect.ismodule(member):
            yield from lines(member, f"{prefix}{name}.")
        elif inspect.isclass(member) and is_own(member) and not issubclass(member, Exception):
            yield f"{prefix}{name}{'' if name in MADE_BY_THE_LIBRARY else signature(member)}"
            yield from lines(member, f"{prefix}{name}.")
        else:
            is_declared = callable(member) and is_own(inspect.unwrap(member))
            yield f"{prefix}{name}{signature(member) if is_declared else ''}"


def test_the_public_api_is_as_listed():
    listed = Path(__file__).with_name("public_api.txt").read_text().splitlines()
    assert list(lines(pdev, "")) == listed


@pytest.mark.parametrize("name", ["nn", "optim", "random"])
def test_a_submodule_shows_nothing_that_it_imports_for_itself(name):
    module = getattr(pdev, name)
    assert {x for x in dir(module) if not x.startswith("_")} == {*module.__all__}


if __name__ == "__main__":
    print(*lines(pdev, ""), sep="\n")
