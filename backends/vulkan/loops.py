"""Catches lavapipe's limit on loops, which would otherwise give a wrong result in silence.

Some releases, Mesa 22 among them, let all the loops of one thread make 65,535 turns between them. After that each loop
ends in its first turn. So a shader ends with a loop of two turns, and raises a flag if it makes fewer.
"""

import numpy as np

from crosstie import DeviceLost
from crosstie.backends import Node, Refusal, ops
from crosstie.backends.vulkan.memory import ALIGNMENT, Place, Pool
from crosstie.backends.vulkan.queue import Queue

_LONGEST_ROW = 2**22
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


def refusal(node: Node) -> Refusal | None:
    """These ops share a row among one group at most, whose threads may each pass over their part three times."""
    by_one_group = ops.Matmul | ops.Linear | ops.ExpertLinear | ops.RmsNorm | ops.L2Norm
    if isinstance(node.op, by_one_group) and node.inputs[0].shape[-1] > _LONGEST_ROW:
        return Refusal(f"its driver ends loops after 65,535 turns, so it takes rows of at most {_LONGEST_ROW:,}")
    return None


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
