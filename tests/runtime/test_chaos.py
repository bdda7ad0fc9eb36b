"""A short chaos run, with every kind of fault at least once. `make chaos` is the long one."""

from pathlib import Path

import pytest
from fault_tools import Training, python


def test_a_short_chaos_run():
    with python(Path(__file__).with_name("chaos.py"), "--faults", 40, "--seed", 1) as process:
        out, err = process.communicate(timeout=110)
    assert process.returncode == 0, out + err
    assert "Survived 40 faults" in out


def test_the_check_of_the_weights_sees_a_wrong_value(device):
    training = Training(device)
    training.train(3)
    training.weights += 1e-8
    with pytest.raises(AssertionError, match="no step"):
        training.check(may_have_lost=3)


def test_the_check_of_the_weights_sees_a_lost_step(device):
    training = Training(device)
    training.train(3)
    training.issued += 1
    with pytest.raises(AssertionError, match="no step"):
        training.check()
