"""What the speed cases time. The rates themselves belong to no test."""

import numpy as np

import crosstie as ct
from crosstie.conformance.harness.catalogue import parse
from crosstie.conformance.harness.traced import Bench
from crosstie.conformance.harness.variants import trials_of
from crosstie.conformance.running import timing


def test_a_fast_node_is_timed_on_copies_that_share_no_weights(monkeypatch):
    case, device, timed = parse("linear/dtype=f16"), ct.find_device("reference"), []
    bench = Bench(device, case.rng())
    (trial,) = trials_of(bench, bench.record(case.family.function, **case.parameters))

    def seconds_a_launch(loaded, launches):
        timed.append(loaded)
        return 0.001 * len(loaded.buffers)

    monkeypatch.setattr(timing, "_seconds_a_launch", seconds_a_launch)
    monkeypatch.setattr(timing, "bytes_to_time", lambda device: 4 * trial.nbytes)
    assert timing.seconds_of(device, trial, piecemeal=False) == 0.001
    weights = [region.host for storage, region in timed[-1]._regions.items() if storage.constant]
    assert len(weights) == 4 and all(np.array_equal(each, weights[0]) for each in weights)
    assert not any(np.shares_memory(each, weights[0]) for each in weights[1:])
