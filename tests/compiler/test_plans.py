"""The structure of the plans that workers build, so that a lost optimisation is noticed."""

import numpy as np
import pytest

import parallel_device as pdev
from helpers import distinct
from pdev_core.compiler import passes, recipe
from pdev_core.compiler.draft import copy_into
from pdev_core.compiler.plans.plan import Plan
from pdev_core.model.forms import Kind
from pdev_core.runtime.worker import here


def of_newest_plan(question):
    values = here.current_member().values
    return question(values[max(id for id in values if type(values[id]) is Plan)])


@pytest.fixture
def ask(device):
    """Calls a traced function, and puts a question to the plan that each worker made for it."""

    def ask(fn, arguments, question):
        traced = pdev.function(fn)
        traced(*arguments)
        answers = device.unpack(device.run(lambda: repr(of_newest_plan(question))))
        assert len(set(answers)) == 1
        return eval(answers[0])

    return ask


def outline(plan):
    """The ops' names, with a fused stretch as a list. Views cost nothing, and are left out."""
    steps = [step for step in plan.instructions if step.kind != recipe.VIEW]
    return [[one.name for one in step.body] or step.name for step in steps]


def chain(x):
    return np.tanh(x * 2 + 1)


def jacobi(u):
    padded = pdev.halo(u)
    u[:, 1:-1] = 0.25 * (padded[2:, 1:-1] + padded[:-2, 1:-1] + padded[1:-1, 2:])


def descend(a, b, x):
    totals = pdev.all_reduce([np.sin(x[0]), np.cos(x[1])])
    a -= 0.1 * totals[0]
    b -= 0.1 * totals[1]


def increment(x):
    x[1:] += 1


def small(device):
    return [device.shard(distinct((8, 64)))]


def large(device):
    return [device.shard(distinct((1200, 512)))]


def weights(device):
    return [*device.replicate([distinct((64,)), distinct((64,))]), *small(device)]


# For each pass: a function, its arguments, a question about its plan, and the answer.
EFFECTS = {
    "dead": (lambda x: (np.exp(x), -x)[1], small, outline, ["negative"]),
    "repeated": (lambda x: np.exp(x) + np.exp(x), small, outline, ["exp", "add"]),
    "buckets": (
        lambda x: (pdev.all_gather(x), pdev.all_gather(-x)),
        small,
        outline,
        ["negative", "all_gather"],
    ),
    "transposes": (
        pdev.grad(lambda w: pdev.global_sum(np.tanh(w[:2] @ w.T))),
        large,
        lambda plan: [step.name for step in plan.instructions].count("add.at"),  # It needs no copy.
        1,
    ),
    "calls": (
        chain,
        small,
        lambda plan: sum(bool(step and step.kind == "calls") for step in plan._names["steps"]),
        2,
    ),
    "constants": (
        lambda x: x + np.exp(pdev.ones(64, device=x.device)),
        small,
        lambda plan: ([step.name for step in plan.setup], outline(plan)),
        (["ones", "exp"], ["add"]),
    ),
    "in place": (
        increment,
        small,
        lambda plan: [
            step.function is copy_into for step in plan.instructions if step.kind == "into"
        ],
        [False],
    ),
    "buffers": (chain, small, lambda plan: len({x.ctypes.data for x in plan.buffers.values()}), 1),
    "packing": (
        descend,
        weights,
        lambda plan: (
            outline(plan)[2:],
            [len(step.outs) for step in plan.instructions if step.several],
        ),
        (["all_reduce", "multiply", "subtract", "subtract"], [1]),
    ),
    "fusion": (
        jacobi,
        large,
        lambda plan: [len(step.body) > 4 for step in plan.instructions if step.body],
        [True],
    ),
    "wide limits": (
        lambda x: np.maximum(x, 0),
        small,
        lambda plan: plan.instructions[0].args[1][0].shape,
        (64,),
    ),
}


@pytest.mark.parametrize("name", sorted(passes.enabled))
def test_each_pass_has_its_effect(device, ask, monkeypatch, name):
    fn, arguments, question, answer = EFFECTS[name]
    assert ask(fn, arguments(device), question) == answer
    monkeypatch.setattr(passes, "enabled", passes.enabled - {name})
    assert ask(fn, arguments(device), question) != answer


def test_sums_and_products_write_into_buffers_and_slices_are_views(device, ask):
    kinds = ask(
        lambda x: (x[1:] @ x[:2].mT).sum(0) + x.mean(0)[:2],
        small(device),
        lambda plan: {step.name: step.kind for step in plan.instructions},
    )
    into, view = ("matmul", "sum", "mean", "add"), ("slice", "matrix_transpose")
    assert kinds == dict.fromkeys(into, recipe.INTO) | dict.fromkeys(view, recipe.VIEW)


def test_an_instruction_keeps_its_ops_form_axes_and_attributes(device, ask):
    found = ask(
        lambda x: np.sort(np.cumsum(pdev.halo(x, 2).T, axis=-1)).sum(axis=-2),
        small(device),
        lambda plan: [
            (step.form.kind.name, step.axes.along, step.attrs.get("axis"))
            for step in plan.instructions
        ],
    )
    assert [(Kind[kind], *rest) for kind, *rest in found] == [
        (Kind.ALONG_AXIS, (0,), 0),
        (Kind.VIEW, (), None),
        (Kind.SCAN, (1,), -1),
        (Kind.ALONG_AXIS, (1,), None),
        (Kind.REDUCTION, (0,), -2),
    ]
