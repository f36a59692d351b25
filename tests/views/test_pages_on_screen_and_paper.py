"""What a reader sees of a report, and of the other pages, on a laptop, on a phone and on paper."""

from functools import cache
from io import BytesIO

import pytest
from pypdf import PdfReader

import simdist
from simdist.formatting import format_days
from simdist.views.figures.cost import plan_page
from simdist.views.page import page as page_of
from simdist.views.quantities import rough
from tests.support.browser import LAPTOP, PHONE, TABLET, needs_chromium, opened, swipe_up

pytestmark = needs_chromium

OWNING = {"purchase": "150k", "kwh": 0.21}
VENDORS = {
    "name": "The support assistant's second fine-tune, for the budget committee",
    "model": "gpt2",
    "cluster": "dgx-a100",
    "training": {"global_batch": 512, "micro_batch": 8},
    "run": {"tokens": "20B"},
    "price": {"currency": "EUR"},
    "plan": {
        "deadline": "3.1 h",
        "budget": "900k",
        "gpus": [8, 16],
        "layout": "written",
        "machines": {
            f"Reserved DGX of vendor {n}": {"price": OWNING | {"node_hour": 20 + n}} for n in range(5)
        },
        "networks": {"InfiniBand": {"price": {"network_node_hour": 1.5, "network_purchase": "20k"}}},
    },
}
# Each scenario, and what its first screen has to say beside the decision and the figures.
REPORTS = {
    "plan": ("plan-lab", ["22 USD an hour", "14,000 USD", "0.20 USD a kWh", "33%", "example", "12 h", "90"]),
    "large plan": (VENDORS, ["20 EUR an hour", "1.50 EUR an hour", "150,000 EUR", "20B tokens", "Gb/s"]),
    "fine-tune": (
        {"include": "fine-tune", "run.samples": "500k", "price": {"gpu_hour": 0.4, "currency": "EUR"}},
        ["0.40 EUR an hour for a GPU", "500,000 samples", "2,048 tokens", "nf4"],
    ),
    "too large": ({"include": "lm-out-of-memory", "run.tokens": "10B"}, ["GPU-hours", "10B tokens"]),
    "no run": ("fine-tune", ["2,048 tokens", "24 GiB"]),
}

# The text that lies wholly on the screen.
ON_SCREEN = """() => {
    const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), range = new Range();
    let words = "";
    while (walker.nextNode()) {
        range.selectNode(walker.currentNode);
        const box = range.getBoundingClientRect();
        if (box.width && box.bottom <= innerHeight && box.right <= innerWidth)
            words += walker.currentNode.data;
    }
    return words;
}"""
FAULTS_OF_A_PLOT = """plot => {
    const frame = plot.getBoundingClientRect(), faults = [];
    const isInside = (box, outer) => box.left >= outer.left - 1 && box.right <= outer.right + 1
        && box.top >= outer.top - 1 && box.bottom <= outer.bottom + 1;
    if (!isInside(plot.querySelector(".main-svg").getBoundingClientRect(), frame)) faults.push("cut off");
    for (const area of plot.querySelectorAll(".nsewdrag"))
        if (area.getBoundingClientRect().width < 0.6 * frame.width) faults.push("squeezed");
    if (plot.querySelector(".scrollbar")?.getBoundingClientRect().height) faults.push("the legend scrolls");
    const texts = [...plot.querySelectorAll("text")].filter(one => one.getBoundingClientRect().width);
    texts.forEach((text, index) => {
        const box = text.getBoundingClientRect(), words = text.textContent;
        if (!isInside(box, frame)) faults.push(`outside: ${words}`);
        if (box.height < 10) faults.push(`tiny: ${words}`);
        for (const other of texts.slice(index + 1)) {
            const its = other.getBoundingClientRect();
            const across = Math.min(box.right, its.right) - Math.max(box.left, its.left);
            const down = Math.min(box.bottom, its.bottom) - Math.max(box.top, its.top);
            if (across > 3 && down > 3) faults.push(`${words} runs into ${other.textContent}`);
        }
    });
    return faults;
}"""
RANGES = "plot => JSON.stringify([plot._fullLayout.xaxis.range, plot._fullLayout.yaxis.range])"


@cache
def report(name):
    return simdist.report(REPORTS[name][0], workers=1)


@cache
def facts(name):
    """The decision, the time and the cost with their ranges, and what they rest on."""
    scenario, rested_on = REPORTS[name]
    result = simdist.plan(scenario, workers=1).recommended if "plan" in name else simdist.predict(scenario)
    figures = []
    if run := result.run:
        cost = result.cost if "plan" in name else run.rented or run.gpu_hours
        figures = [*(format_days(days).split()[0] for days in run.days), *map(rough, cost)]
    return [report(name).headline, *figures, *rested_on, "not timed", "Ranges"]


def missing(expected, text):
    return [one for one in expected if "".join(one.split()) not in "".join(text.split())]


def faults_on_a_phone(page):
    faults = [fault for plot in page.locator(".plot").all() for fault in plot.evaluate(FAULTS_OF_A_PLOT)]
    return faults + ["too wide"] * (page.evaluate("document.documentElement.scrollWidth") > 390)


@pytest.mark.parametrize("name", REPORTS)
def test_a_laptop_s_first_screen_and_the_first_printed_page_hold_what_a_budget_needs(name, tmp_path):
    with opened(report(name).html, tmp_path, LAPTOP) as (page, console, _):
        assert missing(facts(name), page.evaluate(ON_SCREEN)) == []
        printed = PdfReader(BytesIO(page.pdf(format="Letter")))  # which is shorter than A4
        assert missing(facts(name), printed.pages[0].extract_text()) == []
        assert console == []


@pytest.mark.parametrize("name", REPORTS)
def test_so_does_a_phone_s_and_every_plot_is_whole_and_legible(name, tmp_path):
    with opened(report(name).html, tmp_path, PHONE) as (page, console, requests):
        assert missing(facts(name), page.evaluate(ON_SCREEN)) == []
        assert faults_on_a_phone(page) == []
        for plot in page.locator("#scaling, #cost").all():
            ring = plot.locator(".scatterlayer .trace").last.locator(".point").first.bounding_box()
            assert ring["width"] > 20 and 0 < ring["x"] < 390 - ring["width"]
        assert console == requests == []


@pytest.mark.parametrize("kind", ["panels", "plan"])
def test_the_pages_of_one_plot_fit_a_phone_too(kind, tmp_path):
    if kind == "plan":
        html = plan_page(simdist.plan("plan-lab", budget=500, workers=1))
    else:
        grid = {"training.precision": ["fp32", "fp16"], "training.micro_batch": [8, 16, 32, 64, 128]}
        job = {"model": "alexnet", "cluster": {"gpu": "t4", "gpus_per_node": 2}}
        frame = simdist.sweep(job, grid | {"training.recompute": ["none", "full"]}, workers=1)
        html = page_of("A sweep", "", simdist.plot(frame), "sweep", "")
    with opened(html, tmp_path, PHONE) as (page, console, _):
        assert faults_on_a_phone(page) == console == []
        assert page.locator(".nsewdrag").count() == (5 if kind == "panels" else 1)


@pytest.mark.parametrize("device", [PHONE, TABLET], ids=["phone", "tablet"])
def test_a_swipe_over_a_plot_scrolls_the_page_and_zooms_nothing(device, tmp_path):
    with opened(report("plan").html, tmp_path, device) as (page, _, _):
        for plot in page.locator(".plot").all():
            area = plot.locator(".nsewdrag")
            area.evaluate("area => area.scrollIntoView({block: 'center'})")
            box, top, ranges = area.bounding_box(), page.evaluate("scrollY"), plot.evaluate(RANGES)
            swipe_up(page, box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
            assert page.evaluate("scrollY") > top + 50
            assert plot.evaluate(RANGES) == ranges


def test_a_mouse_still_zooms_and_plots_follow_the_window_and_the_printer(tmp_path):
    with opened(report("plan").html, tmp_path, LAPTOP) as (page, console, _):
        plot = page.locator("#timeline")
        plot.scroll_into_view_if_needed()
        box, ranges = plot.locator(".nsewdrag").bounding_box(), plot.evaluate(RANGES)
        page.mouse.move(box["x"] + 50, box["y"] + 20)
        page.mouse.down()
        page.mouse.move(box["x"] + 200, box["y"] + 80, steps=3)
        page.mouse.up()
        page.wait_for_function(f"ranges => ({RANGES})(timeline) != ranges", arg=ranges)
        from_wide = len(PdfReader(BytesIO(page.pdf())).pages)

        page.set_viewport_size(PHONE["viewport"])
        page.wait_for_function("[...document.querySelectorAll('.plot')].every(p => p.layout.width < 390)")
        assert faults_on_a_phone(page) == []
        assert len(PdfReader(BytesIO(page.pdf())).pages) == from_wide
        assert console == []
