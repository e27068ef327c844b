import gzip
import json
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

import crosstie as ct
from crosstie.conformance.evidence.features import features_of
from crosstie.conformance.harness.catalogue import catalogue, parse
from crosstie.conformance.matrix import report, rows
from crosstie.conformance.reporting import sources
from crosstie.core.contract import certificates
from crosstie.core.contract.certificates import Feature, Finding, Result
from crosstie.plugins.cli.main import main
from tests.conformance.matrix.conftest import timed

DOCS = Path(__file__).parents[3] / "docs"


@pytest.fixture
def matrix(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("CROSSTIE_CACHE", str(tmp_path))

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stopped:
            main(["matrix", *map(str, arguments)])
        printed = capsys.readouterr()
        assert stopped.value.code == status, printed.err
        return printed

    return run


def statuses(record):
    return {feature["name"]: [cell["status"] for cell in feature["cells"]] for feature in record["features"]}


def test_machines_become_columns(matrix, two_machines):
    record = json.loads(matrix(two_machines, two_machines / "b/sound.json", "--json").out)
    assert [(device["label"], device["software"]) for device in record["devices"]] == [("cpu", False), ("vulkan", True)]
    assert statuses(record) == {
        "copy": ["native", "partial"],
        "softmax": ["native", "decomposed"],
        "rope": ["native", "untested"],
        "linear Q4_0": ["native", "unsupported"],
    }
    cell = record["features"][0]["cells"][1]
    assert cell["limits"][0]["tags"] == ["layout:transposed", "op:copy"]
    assert cell["failures"][0]["repeat"] == "crosstie conform --case x"


def test_each_device_has_a_verdict_and_a_line_of_the_badge(matrix, two_machines, tmp_path):
    record = json.loads(matrix(two_machines, "--json", "--out", tmp_path / "badge.svg").out)
    assert [device["verdict"] for device in record["devices"]] == [
        "Passed 4 cases and failed none. Features: 4 native.",
        "Failed 1 case and passed 2. Features: 1 decomposed, 1 partial, 1 unsupported, 1 untested.",
    ]
    texts = [each.text for each in ElementTree.parse(tmp_path / "badge.svg").iterfind("{*}text")]
    assert texts == ["crosstie cpu", "4 passed", "crosstie vulkan", "1 failed, 2 passed"]


def test_onnx_ops_get_rows_with_their_rates(matrix, two_machines):
    sound = certificates.read(two_machines / "b/sound.json")
    tests = [
        Result("onnx_node/op=Add,test=a", "ONNX Add", "pass", "native"),
        Result("onnx_node/op=Add,test=b", "ONNX Add", "unsupported", message="it has no strings"),
    ]
    certificates.write(replace(sound, results={each.case: each for each in tests}), two_machines / "b/sound.json")
    printed = matrix(two_machines).out
    assert "| ONNX Add | ◐ partial, 1 of 2 | ? untested |" in printed and "it has no strings" in printed


def test_speeds_are_shares_of_the_best_in_their_unit_unless_the_certificate_is_old(matrix, two_machines):
    old = json.loads(matrix(two_machines, "--json").out)
    assert {cell["share"] for feature in old["features"] for cell in feature["cells"]} == {None}
    certificates.write(timed(certificates.read(two_machines / "b/sound.json")), two_machines / "b/sound.json")
    record = json.loads(matrix(two_machines, "--json").out)
    assert record["devices"][0]["speed_limits"] == {"GB/s": 40, "GFLOP/s": 500}
    assert [feature["cells"][0]["share"] for feature in record["features"]] == [1, 0.25, 1, None]
    assert "| softmax | 10 GB/s | █████ 25% |" in matrix(two_machines).out


def test_a_row_is_not_native_for_work_that_it_never_tried_and_a_sibling_declined():
    def result(case, route):
        tags = "op:expert_linear" + (" weights:view" if "sliced" in case.id else "")
        return Result(case.id, case.feature, "pass", route, tags)

    def row(name, *cases):
        cases = [parse(f"expert_linear/{each}") for each in (*cases, "dtype=Q4_0,weights=sliced,rows=2")]
        cases += [parse(f"expert_linear/dtype=Q4_0,rows={rows}") for rows in range(1, 20)]
        declined = {each.id for each in cases if "Q4_0" in each.id and "sliced" in each.id}
        results = {each.id: result(each, "decomposed" if each.id in declined else "native") for each in cases}
        results["linear"] = Result("linear", "linear f32", "pass", "native", "op:linear")
        return next(each for each in features_of([*cases, parse("linear")], results, ()) if each.name == name)

    untried = row("expert_linear Q4_K", "dtype=Q4_K", "dtype=Q4_0,weights=sliced")
    assert (untried.status, *untried.limits[0][:2]) == ("partial", "untested", "weights:view")
    assert row("expert_linear Q4_K", "dtype=Q4_K,weights=sliced", "dtype=Q4_0,weights=sliced").status == "native"
    assert row("linear f32", "dtype=Q4_0,weights=sliced").status == "native"


def test_every_row_of_weights_tries_a_view_of_them():
    cases = [each for each in catalogue(*ct.find_devices("cpu")) if "weights" in each.parameters]
    viewed = {each.feature for each in cases if each.parameters["weights"] != "constant"}
    assert {each.feature for each in cases if each.family.group == "Weights"} <= viewed and viewed


def test_the_projects_matrix_explains_itself():
    record = report.build(sources.merge(map(sources.read, sources.files([DOCS / "certificates"]))))
    cells = [cell for feature in record["features"] for cell in feature["cells"]]
    assert all(cell["limits"] for cell in cells if cell["status"] in ("decomposed", "partial", "unsupported"))
    assert all(feature["description"] for feature in record["features"])
    assert "inapplicable" in statuses(record)["norms_into_delta"]
    assert "inapplicable" not in statuses(record)["maps_into_reduction"]


def test_every_row_of_the_suite_has_a_description():
    cases = [each for each in catalogue(*ct.find_devices("cpu")) if not each.id.startswith("tiny_model")]
    assert not {each.feature for each in cases if not rows.description(each.feature, each.family.group)}


def test_markup_stays_text_in_markdown(matrix, two_machines):
    name = certificates.read(two_machines / "a/faulty.json").identity.description
    tokens = MarkdownIt().enable("table").parse(matrix(two_machines).out)
    texts = [child.content for token in tokens for child in token.children or () if child.type == "text"]
    assert {name, f"{name} ", "● native, 12.3 GB/s†", "layout:transposed op:copy", "vulkan (software)"} <= set(texts)


def test_a_failure_on_one_of_two_like_machines_shows_until_the_code_changes(two_machines):
    faulty = certificates.read(two_machines / "a/faulty.json")
    features = (Feature("copy", "Primitives", "native"), Feature("softmax", "Ops", "untested"))
    later = replace(faulty, date="2027", results={}, disabled=(), features=features)
    for runs in ([faulty, later], [later, faulty]):
        assert statuses(report.build(sources.merge(runs))) == statuses(report.build([faulty]))
    mended = replace(later, identity=later.identity._replace(sources="new"))
    assert statuses(report.build(sources.merge([mended, faulty]))) == {"copy": ["native"], "softmax": ["untested"]}
    other_driver = replace(later, identity=later.identity._replace(driver="new"))
    assert [each["label"] for each in report.build(sources.merge([other_driver, faulty]))["devices"]] == [
        "vulkan 1",
        "vulkan 2",
    ]


def test_nothing_looks_usable_on_a_disqualified_device(two_machines):
    sound = certificates.read(two_machines / "b/sound.json")
    broken = replace(sound, disabled=(Finding("disabled", certificates.WHOLE_DEVICE, "uploads lose bytes"),))
    cells = [feature["cells"][0] for feature in report.build([broken])["features"]]
    assert {(cell["status"], cell["rate"], cell["limits"][0]["reason"]) for cell in cells} == {
        ("disabled", None, "uploads lose bytes")
    }


def test_kept_copies_give_the_same_files(matrix, two_machines, tmp_path):
    def written(source, *more):
        paths = [tmp_path / "new folder" / f"report{suffix}" for suffix in (".md", ".json", ".HTML")]
        assert not matrix(source, *more, *(f"--out={path}" for path in paths)).out
        return [path.read_bytes() for path in paths]

    assert written(two_machines, "--keep", tmp_path / "kept") == written(tmp_path / "kept", "--keep", tmp_path / "kept")
    assert len(list((tmp_path / "kept").iterdir())) == 2


def test_a_few_new_cases_do_not_replace_a_kept_run(matrix, tmp_path):
    whole = sources.read(next((DOCS / "certificates").glob("cpu-*")))
    sources.keep(whole, tmp_path / "kept")
    identity = whole.identity._replace(suite="later")
    few = replace(whole, identity=identity, date="2100-01-01", results=dict(list(whole.results.items())[:6]))
    certificates.write(few, tmp_path / "few.json")
    assert "has only 6" in matrix(tmp_path / "kept", tmp_path / "few.json").err
    assert "left as it is" in matrix(tmp_path / "few.json", "--keep", tmp_path / "kept", status=1).err
    assert sources.read(next((tmp_path / "kept").iterdir())) == whole


def test_a_name_cannot_steer_the_terminal(matrix, two_machines):
    sound = sources.read(two_machines / "b/sound.json")
    certificates.write(
        replace(sound, identity=sound.identity._replace(driver="a\x1b[2J\x07b")), two_machines / "c.json"
    )
    assert "a \\[2J b" in matrix(two_machines / "c.json").out


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("bad.json", lambda text: text[:-40], "is damaged"),
        ("bad.json", lambda text: text.replace(b'"wrong"', b'"pass"'), "checksum"),
        ("bad.json", lambda text: text.replace(b'"version": ', b'"version": 9'), "upgrade"),
        ("bad.json.gz", lambda text: gzip.compress(text)[:-20], "cannot read"),
        ("bad.json.gz", lambda text: gzip.compress(bytes(2**20)) * 65, "more than 64 MiB"),
    ],
)
def test_a_bad_certificate_is_named_and_the_old_report_is_kept(matrix, two_machines, tmp_path, name, damage, cause):
    (two_machines / name).write_bytes(damage((two_machines / "a/faulty.json").read_bytes()))
    (tmp_path / "report.md").write_text("old")
    message = matrix(two_machines, "--out", tmp_path / "report.md", status=1).err
    assert name in message and cause in message
    assert (tmp_path / "report.md").read_text() == "old"


def test_by_default_it_reads_the_cache_and_leaves_out_what_is_damaged(matrix, two_machines):
    (two_machines / "a/faulty.json").write_text("{")
    printed = matrix("--json")
    assert "faulty.json is damaged" in printed.err
    assert [device["backend"] for device in json.loads(printed.out)["devices"]] == ["cpu"]


def test_mistakes_are_explained(matrix, two_machines, tmp_path, monkeypatch):
    assert ".html, .md, .json" in matrix("--out", tmp_path / "report.pdf", status=1).err
    assert "one of the certificates" in matrix(two_machines, "--out", two_machines / "b/sound.json", status=1).err
    assert "No such file" in matrix(tmp_path / "absent.json", status=1).err
    (tmp_path / "empty").mkdir()
    assert "holds no certificate" in matrix(tmp_path / "empty", status=1).err
    monkeypatch.setenv("CROSSTIE_CACHE", str(tmp_path / "empty"))
    assert "crosstie conform" in matrix(status=1).err
