"""The page in a real browser: playwright, with the system's chromium."""

import pytest

from crosstie.conformance.matrix import page as html
from crosstie.conformance.matrix import report
from crosstie.conformance.reporting import sources
from tests.conformance.matrix.conftest import timed

pytestmark = pytest.mark.slow

CONTRAST = """(element) => {
  const context = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
  const luminance = (...colours) => {
    for (const colour of colours) { context.fillStyle = colour; context.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...context.getImageData(0, 0, 1, 1).data].map((v) => ((v / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const [own, table] = [element, element.closest("table")].map((each) => getComputedStyle(each));
  return luminance(own.color) / luminance(table.backgroundColor, own.backgroundColor);
}"""


@pytest.fixture
def page(browser, two_machines, tmp_path):
    file, opened, problems = tmp_path / "matrix.html", browser.new_page(offline=True), []
    file.write_text(html.render(report.build(sources.merge(map(sources.read, sources.files([two_machines]))))), "utf-8")
    for event in ("pageerror", "console", "dialog"):
        opened.on(event, lambda problem: problems.append(problem))
    opened.on("request", lambda request: request.url == file.as_uri() or problems.append(request))
    opened.goto(file.as_uri())
    yield opened
    opened.close()
    assert not problems


def shown(page):
    return page.locator("tr.feature:visible th code").all_inner_texts()


def columns(page):
    return page.locator("thead .name:visible").all_inner_texts()


def test_the_chart_draws_each_share_and_fits_a_phone(page, two_machines, tmp_path):
    page.set_viewport_size({"width": 390, "height": 800})
    (tmp_path / "matrix.html").write_text(
        html.render(report.build([timed(sources.read(two_machines / "b/sound.json"))])), "utf-8"
    )
    page.reload()
    whole, quarter = (bar.bounding_box()["width"] for bar in page.locator(".track span").all())
    assert quarter == pytest.approx(whole / 4, abs=1) and whole > 40
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_search_and_filters(page):
    assert shown(page) == ["copy", "softmax", "rope", "linear Q4_0"]
    for words, expected in [
        ("q4_0 LIN", ["linear Q4_0"]),
        ("transposed", ["copy"]),
        ("ops", ["softmax", "rope"]),
        ("(", ["copy"]),
        ("strided copy", ["copy"]),
        ("zz", []),
    ]:
        page.get_by_role("searchbox").fill(words)
        assert shown(page) == expected
    assert page.get_by_text("No feature matches").is_visible()
    page.get_by_role("searchbox").fill("")
    page.get_by_role("checkbox", name="disabled").check()
    page.get_by_role("checkbox", name="untested").check()
    assert shown(page) == ["copy", "rope"]
    assert page.locator("output").inner_text() == "2 of 4 features"
    page.get_by_label("Device", exact=True).select_option(label="cpu: Plain processor")
    assert shown(page) == []
    assert columns(page) == ["cpu"]


def test_a_word_that_names_a_device_chooses_its_column(page):
    for words, expected in [
        ("Q4_0 vulkan", ["vulkan"]),
        ("plain q4_0", ["cpu"]),
        ("cpu vulkan q4_0", ["cpu", "vulkan"]),
    ]:
        page.get_by_role("searchbox").fill(words)
        assert (shown(page), columns(page)) == (["linear Q4_0"], expected)


def test_only_differences_leaves_out_rows_that_agree(page):
    page.get_by_label("Device", exact=True).select_option("0")
    page.get_by_label("only differences").check()
    assert shown(page) == []
    page.get_by_label("Compare with").select_option("1")
    assert (len(shown(page)), columns(page)) == (4, ["cpu", "vulkan"])


def test_the_address_holds_the_view(page):
    page.get_by_role("searchbox").fill("o")
    page.get_by_role("checkbox", name="decomposed").check()
    page.get_by_role("button", name="decomposed").click()
    page.reload()
    assert shown(page) == ["softmax"]
    assert "no kernel for softmax" in page.get_by_role("dialog").inner_text()
    page.go_back()
    page.locator("dialog").wait_for(state="hidden")
    page.go_back()
    page.locator("tr.feature", has_text="rope").wait_for()
    assert page.get_by_role("searchbox").input_value() == "o"
    assert not page.get_by_role("checkbox", name="decomposed").is_checked()


def test_a_phone_needs_no_sideways_scroll_but_the_tables(page):
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.get_by_role("link", name="copy").click()
    box = page.get_by_role("dialog").bounding_box()
    assert (box["x"], box["width"]) == (0, 390)


def test_the_keyboard_reaches_a_failing_case_and_comes_back(page):
    for key in ["/", *["Tab"] * 11, "End", "ArrowRight", "ArrowRight", "Home", "Enter"]:
        page.keyboard.press(key)
    assert page.get_by_role("dialog").get_by_role("heading", level=2).inner_text() == "copy on vulkan"
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert "crosstie conform --case x" in page.locator("article:focus").inner_text()
    page.keyboard.press("Escape")
    page.keyboard.press("ArrowDown")
    assert page.locator(":focus").inner_text().split() == ["◇", "decomposed", "1", "case"]


def test_markup_stays_text(page, two_machines):
    name = sources.read(two_machines / "a/faulty.json").identity.description
    assert page.locator(".hardware").last.inner_text() == name
    assert page.locator(".badge").inner_text() == "software"
    page.get_by_role("button", name="partial").click()
    assert page.get_by_role("dialog").inner_text().count(name) == 3
    assert not page.locator("img").count()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_status_is_a_legible_word(page, scheme):
    page.emulate_media(color_scheme=scheme)
    for button in page.locator("td button").all():
        assert button.get_attribute("class") in button.inner_text()
        ratio = button.evaluate(CONTRAST)
        assert (ratio if scheme == "dark" else 1 / ratio) > 4.5
