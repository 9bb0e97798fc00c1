"""The report, as headless Chromium lays it out."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
from duoscore.protocol.questions import Choice
from labelled import ORIGIN, result, results, write
from services import PATIENCE_S, run

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
MARKUP = "</bdi></td></title><script>document.title='ran'</script><img src=x> &amp; {{ 7*7 }} a_<i>b</i>"
# The report may run no script, so a page around it takes the measurements.
FRAME = """<!doctype html><iframe src="report.html" width="1200" height="900"></iframe><pre></pre><script>
onload = () => {
  const frame = document.querySelector("iframe"), page = frame.contentDocument;
  const all = selector => [...page.querySelectorAll(selector)];
  const texts = selector => all(selector).map(element => element.textContent);
  const overflow = width => (frame.width = width, frame.offsetWidth, page.documentElement.scrollWidth - width);
  const isInside = (inner, outer) => inner.left >= outer.left && inner.right <= outer.right
    && inner.top >= outer.top && inner.bottom <= outer.bottom;
  document.querySelector("pre").textContent = JSON.stringify({
    title: page.title,
    foreign: all("script, img, i, link, iframe, [src]").length,
    verdict: texts("#verdict strong")[0],
    figures: all("#overall td.number").map(cell => cell.firstChild.textContent),
    first: texts("#disagreements tbody:first-of-type bdi"),
    problems: texts("#problems p"),
    charts: all("svg").map(svg => ({
      name: svg.ariaLabel,
      drawn: [...svg.querySelectorAll("polyline:not(.guide)")].every(line => line.getTotalLength() > 20),
      inside: [...svg.querySelectorAll("polyline, circle")]
        .every(shape => isInside(shape.getBoundingClientRect(), svg.getBoundingClientRect())),
    })),
    overflow: [overflow(1200), overflow(400)],
  });
};
</script>"""


def measure(folder):
    (folder / "frame.html").write_text(FRAME)
    quiet = ["background-networking", "component-update", "sync", "quic", "gpu", "dev-shm-usage"]
    command = [BROWSER, "--headless", "--no-first-run", *(f"--disable-{name}" for name in quiet)]
    command += ["--no-sandbox"] if os.geteuid() == 0 else []
    command += [f"--user-data-dir={folder / 'profile'}", "--allow-file-access-from-files", "--dump-dom"]
    done = subprocess.run([*command, (folder / "frame.html").as_uri()], capture_output=True, timeout=PATIENCE_S)
    found = re.search(r"<pre>(.+?)</pre>", done.stdout.decode(), re.DOTALL)
    assert found, done.stderr.decode()
    return json.loads(html.unescape(found[1]))


@pytest.mark.skipif(not BROWSER and not os.environ.get("CI"), reason="needs Chromium on PATH")
def test_the_report_draws_its_charts_and_keeps_text_as_text(tmp_path):
    assert BROWSER, "CI must install Chromium"
    asked = {MARKUP: Choice(criteria=dict.fromkeys([MARKUP, "x" * 300]))}
    apart = result(81, {MARKUP: [1.0, 0.0]}, {MARKUP: [0.0, 1.0]}, {MARKUP: MARKUP}, asked, state=MARKUP, id="<i>")
    rows = [ORIGIN | {"K": {"name": MARKUP}}, *results(80, skills=(1.5, 1.5)), apart]
    saved = write(tmp_path / "<i>.jsonl", [*rows, {"status": "error", "error": MARKUP, "line": 82}])
    done = run("eval", saved, "--against", saved, "--report", tmp_path / "report.html", "--json", "-")
    models = json.loads(done.stdout)["overall"]["models"]
    page = measure(tmp_path)
    assert (page["title"], page["foreign"]) == ("duoscore: <i>.jsonl", 0)
    assert page["first"] == [MARKUP, "<i>", MARKUP, MARKUP, MARKUP, "x" * 300, MARKUP]
    assert page["problems"] == [f"line 82: {MARKUP}"]
    assert page["verdict"] == "Yes: Duo beats K alone."
    assert page["figures"] == [f"{each['value']:.3f}" for metrics in models.values() for each in metrics.values()]
    assert [chart["name"] for chart in page["charts"]] == [
        "Reliability", "Accuracy against coverage", "The cascade's cost against accuracy",
        "Reliability: noul", "Reliability: choice", "Reliability: score",
    ]  # fmt: skip
    assert all(chart["drawn"] and chart["inside"] for chart in page["charts"])
    assert max(page["overflow"]) <= 0
    assert not re.search(r"https?:|url\(|@import", (tmp_path / "report.html").read_text())
