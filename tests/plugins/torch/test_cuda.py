"""Tensors that PyTorch holds on a GPU."""

import pytest
import torch
from torch import nn

from crosstie.plugins.torch import crossing
from tests.plugins.torch.support import assert_near, compiled

pytestmark = [
    pytest.mark.needs_device("cuda"),
    pytest.mark.skipif(not torch.cuda.is_available(), reason="this PyTorch sees no GPU"),
]
SLOW_CYCLES = 200_000_000


def test_tensors_cross_without_a_copy():
    x = torch.randn(4, 6, device="cuda")[1:, ::2]
    array = crossing.to_crosstie(x)
    assert array.device is crossing.device_at(x.device) and array.device.name.startswith("cuda")
    assert torch.from_dlpack(array).data_ptr() == x.data_ptr()


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_results_stay_on_the_gpu_and_follow_the_weights(device, dtype):
    model, x = nn.Sequential(nn.Linear(64, 64), nn.GELU()).to("cuda", dtype), torch.randn(3, 64).to("cuda", dtype)
    run = compiled(model, device)
    for _ in range(2):
        assert run(x).device == x.device
        assert_near(run(x), model(x), 2e-2)
        model[0].weight.data.mul_(2)


@pytest.mark.parametrize("masked", [False, True])
def test_attention_runs_under_autocast(masked):
    q, mask = torch.randn(2, 4, 16, 32, device="cuda"), torch.randn(16, 16, device="cuda") if masked else None

    def f(q):
        return nn.functional.scaled_dot_product_attention(q, q, q, mask)

    with torch.autocast("cuda"):
        assert_near(compiled(f, None)(q), f(q), 2e-2)


def test_a_call_waits_for_pytorchs_stream():
    run, x = compiled(lambda x: x + 1, None), torch.zeros(1024, device="cuda")
    run(x)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW_CYCLES)
        assert run(x.fill_(5)).eq(6).all()


def test_a_dropped_result_is_not_reused_while_pytorch_reads_it():
    run = compiled(lambda x: x.cuda() + 1, None)
    result = run(torch.zeros(1024))
    torch.cuda._sleep(SLOW_CYCLES)
    copy = result.clone()
    del result
    run(torch.ones(1024))
    assert copy.eq(1).all()


def test_a_bad_index_raises_on_any_call_and_the_next_call_works():
    table = nn.Embedding(5, 8).cuda()
    run, good, bad = compiled(table, None), torch.tensor([4, 0]).cuda(), torch.tensor([5, 0]).cuda()
    for _ in range(3):
        assert torch.equal(run(good), table(good))
        with pytest.raises(IndexError):
            run(bad)


def test_a_freed_input_is_read_before_its_memory_is_reused():
    run = compiled(lambda x: (x @ x @ x).sum(), None)
    results = [run(torch.full((1024, 1024), float(n % 3), device="cuda")) for n in range(12)]
    assert [each.item() for each in results] == [(n % 3) ** 3 * 2.0**40 for n in range(12)]
