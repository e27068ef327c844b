"""Weights are prepared once, and yet are never out of date."""

import gc
import weakref

import pytest
import torch
from torch import nn

from crosstie.plugins.torch import weights
from tests.plugins.torch.support import assert_same, compiled

pytestmark = pytest.mark.slow


def network():
    return nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64)).eval()


@pytest.fixture
def made(monkeypatch):
    """Has an entry for each constant that is made."""
    found, make = [], weights.as_constant
    monkeypatch.setattr(weights, "as_constant", lambda tensor: found.append(tensor.shape) or make(tensor))
    return found


def optimiser_step(model):
    with torch.enable_grad():
        model(torch.randn(4, 64)).square().sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


def replace_data_twice(model):
    for _ in range(2):
        model[0].weight.data = torch.randn(64, 64)


CHANGES = {
    "load_state_dict": lambda model: model.load_state_dict(network().state_dict()),
    "assign": lambda model: model.load_state_dict(network().state_dict(), assign=True),
    "optimiser": optimiser_step,
    "one element": lambda model: model[0].weight[3, 5].add_(1),
    "buffer": lambda model: model[1].running_mean.add_(1),
    "new data": replace_data_twice,
    "through data": lambda model: model[0].weight.data.mul_(2),
    "one row through data": lambda model: model[0].weight.data[7].zero_(),
    "one element of a small one through data": lambda model: model[0].bias.data[9].add_(1),
    "through numpy": lambda model: model[0].weight.detach().numpy().fill(0.1),
}


@pytest.mark.parametrize("early", [False, True], ids=["compared first", "started early as on a GPU"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen(change, early, monkeypatch):
    start = weights.Instances.run
    monkeypatch.setattr(weights.Instances, "run", lambda self, given, work, _: start(self, given, work, early))
    model, x = network(), torch.randn(2, 64)
    run = compiled(model, "cpu")
    before = run(x)
    CHANGES[change](model)
    assert_same(run(x), model(x))
    assert not torch.allclose(before, model(x))


@pytest.mark.parametrize("compile_the_step", [False, True])
def test_a_fused_optimisers_step_on_one_row_is_seen(compile_the_step):
    model, ids = nn.Embedding(5000, 16), torch.tensor([777])
    with torch.enable_grad():
        model(ids).sum().backward()
    run, optimiser = compiled(lambda ids: model(ids) * 2, "cpu"), torch.optim.SGD(model.parameters(), 0.5, fused=True)
    step = torch.compile(lambda: optimiser.step(), backend="eager") if compile_the_step else optimiser.step
    for _ in range(weights.CHANGES_IN_A_ROW + 2):
        assert_same(run(ids), model(ids) * 2)
        step()


def test_instances_keep_their_own_weights_for_all_shapes(made):
    models = network(), network()
    runs = [compiled(each) for each in models]
    for rows in (2, 2, 3, 4):
        x = torch.randn(rows, 64)
        assert_same([run(x) for run in runs], [model(x) for model in models])
    assert len(made) == 2 * 6


def test_weights_made_in_inference_mode_are_read_on_each_call():
    with torch.inference_mode():
        model, x = network(), torch.randn(2, 64)
        run = compiled(model, "cpu")
        run(x)
        model[0].weight[3, 5] += 1
        assert_same(run(x), model(x))


def test_a_weight_that_keeps_changing_stops_being_a_constant(made):
    model, x = network(), torch.randn(2, 64)
    run = compiled(model)
    for _ in range(10):
        model[0].bias.add_(1)
        assert_same(run(x), model(x))
    assert made.count((64, 64)) == 1 and len(made) < 6 + weights.CHANGES_IN_A_ROW


def test_constants_go_with_their_model():
    run, model = compiled(lambda model, x: model(x)), network()
    run(network(), torch.randn(2, 64))
    run(model, torch.randn(2, 64))
    constant = weakref.ref(weights._weights[model[0].weight].constant.view.storage)
    del model
    gc.collect(), gc.collect()
    assert constant() is None
