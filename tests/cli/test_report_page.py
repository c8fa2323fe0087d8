"""The page of `ckpt report --html`. The tests in a browser are soaks, as Chromium is slow to install."""

import math
import re
from html.parser import HTMLParser

import ckptd
import numpy as np
import pytest
from browser import Browser
from programs import ckpt, ckpt_json
from trainers import FIXTURES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MARKUP = "</title></svg><script>alert(1)</script><img src=x onerror=alert(1)>\"'&amp;"
CONTROLS, ESCAPED = "\x1b[2J\n\u202e", r"\x1b[2J\x0a\u202e"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def show(browser, tmp_path):
    def show(run):
        page = tmp_path / "page.html"
        ckpt("report", run, "--html", page)
        browser.open(page)
        requests = [event["request"]["url"] for event in browser.events_of("Network.requestWillBeSent")]
        assert [url for url in requests if url != "data:,"] == [page.as_uri()]
        assert browser.events_of("Log.entryAdded") == []  # which a faulty SVG path would add to
        assert browser.each("script, img, iframe, object, a") == []
        # SVG fills a shape with black unless it is told otherwise.
        areas = "element.getBBox().width * element.getBBox().height && getComputedStyle(element).fill"
        assert "rgb(0, 0, 0)" not in browser.each("svg path, svg rect", areas)

    return show


def contrast(*colours):
    """As WCAG defines it."""

    def luminance(colour):
        parts = np.array(re.findall(r"\d+", colour)[:3], dtype=float) / 255
        linear = np.where(parts <= 0.04045, parts / 12.92, ((parts + 0.055) / 1.055) ** 2.4)
        return linear @ [0.2126, 0.7152, 0.0722]

    darker, lighter = sorted(map(luminance, colours))
    return (lighter + 0.05) / (darker + 0.05)


def train_into_trouble(run, name="w", **options):
    """Its loss falls from 3 to 1, but for a spike and a NaN. It rolls back from both, and fails once."""
    state, bad, step = {name: np.zeros(4)}, {50: 1e30, 90: math.nan}, 0
    for last in (70, 120):
        with ckptd.Checkpointer(run, **options) as checkpointer:
            checkpointer.restore(state)
            while step < last:
                step += 1
                loss = bad.pop(step, 3 - step / 60)
                state[name] += loss
                never_skipped = step in (1, 48, 49, 50, 88, 89, 90, last)
                if checkpointer.save(step, state, metrics={"loss": loss}, persist=never_skipped).alarms:
                    step = checkpointer.rollback(state).step


@pytest.mark.soak
def test_the_page_shows_the_curve_and_what_befell_it(run, show, browser, start_trainer):
    train_into_trouble(run)
    script = """
        checkpointer = ckptd.Checkpointer(run)
        checkpointer.save(121, checkpointer.restore().state, metrics={"loss": 1.0})
        pause()
    """
    start_trainer(script).kill_at_pause()
    ckpt("stop")
    show(run)
    report = ckpt_json("report", run)
    figures = dict(zip(browser.each("dt"), browser.each("dd b"), strict=True))
    assert figures["Steps lost"] == str(report["steps_lost"]) != "0"
    endings = ["rolled back", "closed", "rolled back", "closed", "crashed"]
    assert browser.each("#attempts td:nth-child(5)") == endings

    for view in ("by-time", "by-step"):
        browser.each(f"label[for={view}]", "element.click()")
        shown = browser.each("svg.chart", "element.checkVisibility() && element.classList[1]")
        assert list(filter(None, shown)) == [view]
        marks = {
            kind: " ".join(browser.each(f".{view} .mark.{kind}"))
            for kind in ("checkpoint", "alarm", "rollback", "crash", "beyond", "nonfinite")
        }
        assert "Checkpoint of step 1:" in marks["checkpoint"]
        assert "spiked at step 50" in marks["alarm"] and "rolled back to step" in marks["rollback"]
        assert marks["crash"] == "Attempt 5 crashed after step 121"
        assert marks["beyond"] == "Loss 1e+30 at step 50"
        assert marks["nonfinite"] == "Loss not finite at step 90"
        # Neither the spike nor the NaN has flattened the curve.
        edges = "(box => [box.top, box.bottom])(element.getBoundingClientRect())"
        curves, grid = (np.ptp(browser.each(f".{view} {part}", edges)) for part in (".line.useful", ".grid"))
        assert 0.8 * grid < curves <= grid

    backgrounds = set()
    for scheme in ("light", "dark"):
        browser.look_like(scheme)
        (card,) = browser.each("#loss", "getComputedStyle(element).backgroundColor")
        backgrounds.add(card)
        for selector, part, least in [
            ("td, th, dt, h2, .legend li", "color", 4.5),
            ("svg text", "fill", 4.5),
            (".line, .mark", "stroke", 3),
        ]:
            colours = set(browser.each(selector, f"getComputedStyle(element).{part}"))
            assert min(contrast(colour, card) for colour in colours) >= least
    assert len(backgrounds) == 2
    browser.look_like(width=400)
    assert browser.evaluate("document.documentElement.scrollWidth") <= 400


@pytest.fixture
def oddly_named_run(tmp_path):
    run = tmp_path / f"<img>{CONTROLS}&"
    train_into_trouble(run, name=f"<img src=x>{CONTROLS}", run_id=MARKUP + CONTROLS)
    return run


def test_names_stay_text_on_the_page_and_on_the_terminal(oddly_named_run, tmp_path):
    text = ckpt("report", oddly_named_run, "--html", tmp_path / "page.html").stdout
    assert text.startswith(MARKUP + ESCAPED) and "<img src=x>" in text
    assert text.replace("\n", "").isprintable()
    assert ckpt_json("report", oddly_named_run)["id"] == MARKUP + CONTROLS

    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag = lambda tag, _attributes: tags.add(tag)
    parser.handle_data = texts.append
    parser.feed((tmp_path / "page.html").read_text())
    assert "svg" in tags and not tags & {"script", "img"}
    assert MARKUP + ESCAPED in texts and any("<img src=x>" in each for each in texts)


@pytest.mark.soak
def test_names_stay_text_in_a_browser(oddly_named_run, show, browser):
    show(oddly_named_run)
    assert browser.each("h1") == [MARKUP + ESCAPED]
    assert browser.evaluate("document.title") == f"{MARKUP}{ESCAPED}: ckptd report"
    assert f"<img>{ESCAPED}&" in browser.each("footer")[0]
    assert "<img src=x>" in browser.each("#events")[0] and "<img src=x>" in browser.each(".mark.alarm")[0]


@pytest.mark.soak
def test_an_old_run_shows_its_checkpoints_and_a_run_without_a_loss_its_steps(run, show, browser):
    show(FIXTURES / "format-1")
    assert "no journal" in browser.each("#notes")[0]
    assert len(browser.each(".by-step .mark.checkpoint")) == 4

    with ckptd.Checkpointer(run) as checkpointer:
        for step in range(1, 4):
            checkpointer.save(step, {}, metrics={MARKUP: 1.0})
    show(run)
    assert browser.each("#loss h2") == ["Steps"]
    assert browser.each(".chart .line", "element.getBBox().height") == [pytest.approx(200, abs=1)]
