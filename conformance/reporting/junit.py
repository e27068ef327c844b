"""Runs as JUnit XML."""

from collections import Counter
from collections.abc import Sequence
from xml.etree import ElementTree

from crosstie.conformance.reporting.reports import Report
from crosstie.conformance.reporting.text import printable
from crosstie.core.contract.certificates import FAILURES


def junit_xml(reports: Sequence[Report]) -> bytes:
    root = ElementTree.Element("testsuites", name="crosstie conform")
    for report in reports:
        name = printable(report.device)
        suite = ElementTree.SubElement(root, "testsuite", name=name, time=f"{report.seconds:.1f}")
        totals = Counter({"tests": len(report.run.results), "failures": 0, "errors": 0, "skipped": 0})
        for result in report.run.results:
            test = ElementTree.SubElement(suite, "testcase", classname=f"{name}.{result.feature}", name=result.case)
            if objection := report.objection(result):
                ElementTree.SubElement(test, "failure", type=result.outcome, message=printable(objection))
                totals["failures"] += 1
            if objection or result.outcome == "pass":
                continue
            waiver = report.waiver(result)
            skipped = waiver or result.outcome not in FAILURES
            kind = "skipped" if skipped else "error" if result.outcome in ("crash", "timeout") else "failure"
            message = printable(f"waived: {waiver.fault}" if waiver else result.message)
            ElementTree.SubElement(test, kind, type=result.outcome, message=message).text = printable(result.repeat)
            totals[kind if skipped else kind + "s"] += 1
        suite.attrib |= {key: str(count) for key, count in totals.items()}
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))
