"""docs/reference/api.md has every public name with its true signature, and no name that is gone."""

import functools
import inspect
import re
from types import ModuleType

import numpy as np
import pytest

import parallel_device as pdev
from helpers import ROOT

PAGE = (ROOT / "docs" / "reference" / "api.md").read_text()
ROW = re.compile(r"^\| (in )?(`.*?) \| (.*) \|$", re.MULTILINE)
SPAN = re.compile(r"`([\w.]+)(\(.*?\))?`")


def entries(page):
    """Each name and its signature, if given: a row's first cell, or all of a row "in `owner`"."""
    found = {}
    for is_list, first, rest in ROW.findall(page):
        if is_list:
            owner = first.strip("`") + "."
            found |= {(owner + name).removeprefix("pdev."): "" for name, _ in SPAN.findall(rest)}
        else:
            found |= dict(SPAN.findall(first))
    return found


def public_names(owner=pdev, prefix=""):
    if owner is pdev:
        names = dir(pdev)
    elif isinstance(owner, ModuleType):
        names = owner.__all__
    else:
        is_tensor_like = owner in (pdev.Variable, pdev.GlobalArray)
        inherited = {*dir(Exception), *(dir(pdev.Tensor) if is_tensor_like else ())}
        names = [name for name in dir(owner) if name[0] != "_" and name not in inherited]
    for name in names:
        yield prefix + name
        member = getattr(owner, name)
        if getattr(member, "__module__", "") == "numpy" or member is np.newaxis:
            continue
        if member is pdev.numpy:  # It has NumPy's names, whichever those are.
            continue
        if isinstance(owner, ModuleType) and isinstance(member, (ModuleType, type)):
            yield from public_names(member, f"{prefix}{name}.")


def signature_of(name):
    signature = inspect.signature(functools.reduce(getattr, name.split("."), pdev))
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    text = str(signature.replace(parameters=parameters, return_annotation=signature.empty))
    return re.sub(r"<class '(.*?)'>", r"\1", text).replace("numpy.", "np.").replace("'", '"')


def faults(page):
    written, public = entries(page), set(public_names())
    found = [f"{name} is missing" for name in sorted(public - written.keys())]
    found += [f"{name} is not public" for name in sorted(written.keys() - public)]
    return found + [
        f"{name}{text} should be {name}{signature_of(name)}"
        for name, text in written.items()
        if text and name in public and text != signature_of(name)
    ]


def test_the_reference_is_the_public_surface():
    assert not faults(PAGE), "bring docs/reference/api.md up to date"


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("| `halo(", "| `hello(", "halo is missing"),
        ("| `halo(", "| `hello(", "hello is not public"),
        ("`ParallelDevice.restart()`", "`ParallelDevice.close()`", "ParallelDevice.restart is"),
        (" `svdvals`,", "", "linalg.svdvals is missing"),
        ("`shift(t, offset=1,", "`shift(t, offset=2,", "should be shift(t, offset=1,"),
    ],
)
def test_a_fault_in_the_reference_is_found(old, new, fault):
    assert fault in "\n".join(faults(PAGE.replace(old, new)))
