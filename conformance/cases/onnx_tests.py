"""ONNX's node tests as cases. The catalogue lists none: `conform --onnx` asks for them."""

from crosstie.conformance.errors import Declined, Unavailable, UsageError
from crosstie.conformance.harness.catalogue import Case, Stage, parse, promise
from crosstie.conformance.harness.driven import Rig
from crosstie.conformance.harness.lockstep import Lockstep
from crosstie.plugins.cli.values import require_extra


def onnx_cases() -> list[Case]:
    require_extra("onnx", "running ONNX's node tests")
    from crosstie.conformance.outside.onnx_nodes import node_tests, op_of

    return [parse(f"onnx_node/op={op_of(test)},test={name}") for name, test in sorted(node_tests().items())]


@promise("ONNX {op}", (), group="Programs", stage=Stage.PROGRAMS)
def onnx_node(rig: Rig, op: str = "", test: str = "") -> None:
    """The device fails only where one of its kernels departs from the oracle, since some tests allow less than that."""
    require_extra("onnx", "running ONNX's node tests")
    from crosstie.conformance.outside.onnx_nodes import excuse_for, node_tests, problem_with
    from crosstie.plugins.onnx import Unsupported

    if test not in node_tests():
        raise UsageError(f"ONNX has no node test {test!r}; `crosstie conform --onnx --list` shows them")
    chosen, options = node_tests()[test], {"certified": False, "disable": rig.disabled}
    try:
        problem = problem_with(chosen, rig.device, **options)
    except Unsupported as reason:
        raise Declined(str(reason)) from None
    if problem and (excuse := excuse_for(chosen)):
        raise Unavailable(f"the test is at fault: {excuse}")
    if problem:
        problem_with(chosen, Lockstep(rig), **options)
        raise Unavailable(f"it misses the test's tolerance, though each kernel is within its own: {problem}")
