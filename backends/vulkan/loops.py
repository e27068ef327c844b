"""Catches lavapipe's limit on loops, which would otherwise give a wrong result in silence.

Some releases, Mesa 22 among them, let all the loops of one thread make 65,535 turns between them. After that each loop
ends in its first turn. So a shader ends with a loop of two turns, and raises a flag if it makes fewer.
"""

from collections.abc import Sequence

import numpy as np

from crosstie import DeviceLost
from crosstie.backends import Node, Refusal, ops
from crosstie.backends.vulkan.memory import ALIGNMENT, Place, Pool
from crosstie.backends.vulkan.queue import Queue

_BY_ONE_GROUP = (ops.Matmul, ops.Linear, ops.ExpertLinear, ops.RmsNorm, ops.L2Norm)
_LONGEST_ROW, _LONGEST_TUNED_ROW = 2**22, 2**16
_LOW, _HIGH = 997, 998
_ENDING = f"""
layout(constant_id = {_LOW}) const int GUARD_LOW = 0;
layout(constant_id = {_HIGH}) const int GUARD_HIGH = 0;
layout(buffer_reference) buffer LoopGuard {{ int wanted; int cut_short; }};
void main() {{
    guarded_main();
    LoopGuard guard = LoopGuard(uvec2(GUARD_LOW, GUARD_HIGH));
    int turns = 0, wanted = guard.wanted;
    while (turns < wanted) turns++;
    if (turns < wanted) guard.cut_short = 1;
}}
"""


def within_limit(node: Node, kernels: Sequence[str] | Refusal) -> Sequence[str] | Refusal:
    """The kernels whose threads stay within the limit.

    A tuned product gives a row to one thread. The generic kernels share it among a group, and pass over it up to three
    times.
    """
    if isinstance(kernels, Refusal) or not isinstance(node.op, _BY_ONE_GROUP):
        return kernels
    length = node.inputs[0].shape[-1]
    kept = [name for name in kernels if length <= (_LONGEST_ROW if name == "generic" else _LONGEST_TUNED_ROW)]
    return kept or Refusal(f"its driver ends loops after 65,535 turns, which a row of {length:,} would pass")


def guarded(source: str) -> str:
    return source.replace("void main()", "void guarded_main()") + _ENDING


class LoopGuard:
    """The flag of one queue's shaders, which every wait on that queue then checks."""

    def __init__(self, queue: Queue) -> None:
        self._driver = queue.adapter.driver
        self._words = Pool(queue, ALIGNMENT, mapped=True).allocate(8)
        self._shared = np.asarray(self._words).view(np.int32)
        self._shared[:] = 2, 0
        address = np.array([Place(self._words.block, self._words.offset).address], np.uint64).view(np.int32)
        self.constants: dict[int, int] = dict(zip((_LOW, _HIGH), address.tolist(), strict=True))
        """The specialisation constants of a guarded shader, by id."""
        queue.late_checks.append(self._check)

    def _check(self) -> None:
        if self._shared[1]:
            # Nothing tells which of the values in memory are wrong.
            raise DeviceLost(
                f"{self._driver} stopped a kernel's loops after 65,535 turns, so its results are wrong; "
                "start the program again with shorter axes, a newer Mesa or another device"
            )
