"""Seeded programs with views and state, spread over devices."""

import random
from dataclasses import replace

import numpy as np

import crosstie as ct
from crosstie.backends.reference.device import ReferenceDevice
from crosstie.backends.simulated import SimulatedDevice, Simulation
from crosstie.backends.simulated.device import ASYNCHRONOUS
from crosstie.core.contract.capabilities import Capabilities

SIDE = 4
KINDS = [
    ASYNCHRONOUS,
    ASYNCHRONOUS,
    ASYNCHRONOUS,
    replace(ASYNCHRONOUS, peer_copy=False),
    replace(ASYNCHRONOUS, async_host_copy=False),
    Capabilities(strided_copy=True),
    None,
]


def random_devices(seed):
    rng, simulation = random.Random(seed), Simulation(seed)
    kinds = [rng.choice(KINDS) for _ in range(rng.randint(2, 4))]
    return [
        SimulatedDevice(simulation, rng.choice("aab"), kind) if kind else ReferenceDevice("host", place)
        for place, kind in enumerate(kinds)
    ]


def random_function(seed, devices):
    """A function of two inputs and two states. The same seed gives the same sums on any devices."""

    def function(x, y, first, second):
        rng = random.Random(seed)
        values, states, device = [x, y, first, second], [first, second], devices[0]
        for _ in range(rng.randint(3, 10)):
            a, b = (rng.choice([v, v.T, v[::-1], ct.broadcast_to(v[1], v.shape)]) for v in rng.choices(values, k=2))
            device = devices[rng.randrange(12) % len(devices)] if rng.random() < 0.7 else device
            with ct.on(device):
                match rng.randrange(5):
                    case 0:
                        rng.choice(states)[:, 1:3] = a[:, :2] * 0.5
                    case 1:
                        rng.choice(states)[...] = ct.tanh(a + b)
                    case 2:
                        values.append(ct.tanh(a @ b))
                    case 3:
                        values.append(ct.concat([a[:1], b[1:]]))
                    case _:
                        values.append(a - b * 0.25)
        return [values[-1] + 1, *rng.sample(values, rng.randint(0, 2))][: rng.randint(0, 6)]

    return function


def arguments(seed, devices):
    rng = np.random.default_rng(seed)
    x, y, first, second = rng.normal(size=(4, SIDE, SIDE)).astype(np.float32)
    homes = [devices[place % len(devices)] for place in rng.integers(0, 12, 2)]
    return x, y, ct.asarray(first, device=homes[0]), ct.asarray(second, device=homes[1])


def run_steps(seed, devices, steps=6, **options):
    """Queue more steps than there are slots, reusing the input arrays, and only then read everything."""
    x, y, *states = arguments(seed, devices)
    step = ct.jit(random_function(seed, devices), devices, certified=False, **options)
    queued = []
    for turn in range(steps):
        x[...] = x + turn
        queued.append(step.submit(x, y, *states) if seed % 2 else step(x, y, *states))
    results = [each.result() for each in reversed(queued)] if seed % 2 else queued
    return [np.asarray(array).tobytes() for arrays in (*results, states) for array in arrays]
