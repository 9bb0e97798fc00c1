"""The report, as headless Chromium lays it out."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
from duoscore.protocol.questions import Choice, Noul
from labelled import ORIGIN, alone, result, results, write
from services import PATIENCE_S, run

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
pytestmark = pytest.mark.skipif(not BROWSER and not os.environ.get("CI"), reason="needs Chromium on PATH")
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
    verdict: texts("#verdict .verdict")[0],
    figures: all("#overall td.number").map(cell => cell.querySelector("bdi").textContent),
    first: texts("#disagreements tbody tr:first-child td:not(.number) > bdi"),
    notes: texts("#disagreements tbody tr:first-child .state small"),
    problems: texts("#problems p"),
    opening: all("details > div")[0].id,
    rows: all("#questions tbody tr").map(row => [...row.cells].map(cell => cell.innerText.split(/\\s+/).join(" "))),
    links: all("#questions a").map(link => page.querySelector(link.hash).closest("details")
      .querySelector("summary bdi").textContent === link.textContent),
    sections: all("[id^=question-]").map(section => {
      const within = selector => [...section.querySelectorAll(selector)];
      return {
        charts: within("svg").map(svg => svg.ariaLabel),
        roles: within(".models td:first-child").map(role => role.textContent),
        recalls: within(".recalls td:first-child").map(name => name.textContent),
        confusions: within(".confusions tbody tr").length,
        mistakes: within(".mistakes td.wrong:last-child small").map(figure => +figure.textContent),
        height: section.offsetHeight,
      };
    }),
    charts: all("svg").map(svg => ({
      drawn: [...svg.querySelectorAll("polyline:not(.guide)")].every(line => line.getTotalLength() > 20),
      inside: [...svg.querySelectorAll("polyline, circle")]
        .every(shape => isInside(shape.getBoundingClientRect(), svg.getBoundingClientRect())),
    })),
    overflow: [overflow(1200), overflow(400)],
  });
};
</script>"""


def measure(folder):
    assert BROWSER, "CI must install Chromium"
    (folder / "frame.html").write_text(FRAME)
    quiet = ["background-networking", "component-update", "sync", "quic", "gpu", "dev-shm-usage"]
    command = [BROWSER, "--headless", "--no-first-run", *(f"--disable-{name}" for name in quiet)]
    command += ["--no-sandbox"] if os.geteuid() == 0 else []
    command += [f"--user-data-dir={folder / 'profile'}", "--allow-file-access-from-files", "--dump-dom"]
    done = subprocess.run([*command, (folder / "frame.html").as_uri()], capture_output=True, timeout=PATIENCE_S)
    found = re.search(r"<pre>(.+?)</pre>", done.stdout.decode(), re.DOTALL)
    assert found, done.stderr.decode()
    return json.loads(html.unescape(found[1]))


def test_the_report_draws_its_charts_and_keeps_text_as_text(tmp_path):
    asked = {MARKUP: Choice(criteria=dict.fromkeys([MARKUP, "x" * 300]))}
    apart = result(81, {MARKUP: [1.0, 0.0]}, {MARKUP: [0.0, 1.0]}, {MARKUP: MARKUP}, asked, state=MARKUP, id="<i>")
    rows = [ORIGIN | {"K": {"name": MARKUP}}, *results(80, skills=(1.5, 1.5)), apart]
    saved = write(tmp_path / "<i>.jsonl", [*rows, {"status": "error", "error": MARKUP, "line": 82}])
    done = run("eval", saved, "--against", saved, "--report", tmp_path / "report.html", "--json", "-")
    models = json.loads(done.stdout)["overall"]["models"]
    page = measure(tmp_path)
    assert (page["title"], page["foreign"]) == ("duoscore: <i>.jsonl", 0)
    assert page["first"] == [MARKUP, MARKUP, MARKUP, MARKUP, "x" * 300, MARKUP]
    assert page["notes"] == ["line 81, id <i>"]
    assert page["problems"] == [f"line 82: {MARKUP}"]
    assert page["verdict"] == "Yes: Duo beats K alone."
    assert page["figures"] == [f"{each['value']:.3f}" for metrics in models.values() for each in metrics.values()]
    assert [each["charts"] for each in page["sections"]] == [
        ["Reliability", "Accuracy against coverage", "Cascade"]
    ] * 5
    assert page["sections"][-1]["recalls"] == [MARKUP] and page["rows"][-1][0].startswith(MARKUP)
    assert all(chart["inside"] for chart in page["charts"]) and all(chart["drawn"] for chart in page["charts"][:12])
    assert max(page["overflow"]) <= 0
    assert not re.search(r"https?:|url\(|@import", (tmp_path / "report.html").read_text())


@pytest.mark.parametrize("roles", [["K"], ["K", "U", "Duo"]])
def test_a_choice_of_77_options_stands_beside_nouls(tmp_path, roles):
    intent = Choice(criteria=dict.fromkeys(f"balance_not_updated_after_cheque_or_cash_deposit_{n}" for n in range(77)))
    asked = {"intent": intent, "urgent": Noul(instructions="Urgent?"), "keen": Noul(instructions="Keen?")}
    rows = results(300, skills=(2, 1.5), asked=asked, leans={"keen": 25})
    saved = write(tmp_path / "saved.jsonl", alone(rows) if roles == ["K"] else [ORIGIN, *rows])
    done = run("eval", saved, "--report", tmp_path / "report.html", "--json", "-")
    groups, page = json.loads(done.stdout)["by_question"], measure(tmp_path)
    assert (page["opening"], page["links"]) == ("questions", [True] * 3)
    for row, group in zip(page["rows"], groups, strict=True):
        assert row[0] == f"{group['name']} {group['type']}, 300 labels"
        assert row[1].startswith(f"{group['models'][roles[-1]]['accuracy']['value']:.3f}")
    assert page["rows"][1][-2].startswith(f"{groups[1]['details'][roles[-1]]['yes']['auc']['value']:.3f}")
    assert [row[-1].partition(" than")[0] for row in page["rows"]] == ["Better", "Better", "No better"]
    choice, *nouls = sections = page["sections"]
    assert sorted(choice["recalls"]) == sorted({row["gold"]["intent"] for row in rows}) and choice["confusions"] == 50
    assert not any(noul["recalls"] for noul in nouls)
    for section in sections:
        assert section["roles"] == roles and section["height"] < 1800
        assert len(section["mistakes"]) == 6 and section["mistakes"] == sorted(section["mistakes"], reverse=True)
    wrong = [(row[roles[-1]]["answers"]["intent"], row["gold"]["intent"]) for row in rows]
    surest = max(max(given["probabilities"].values()) for given, gold in wrong if given["choice"] != gold)
    assert choice["mistakes"][0] == round(surest, 2)
    assert len(page["charts"]) == sum(len(section["charts"]) for section in sections) == (6 if roles == ["K"] else 9)
    assert all(chart["inside"] for chart in page["charts"]) and max(page["overflow"]) <= 0
