"""Reports in every format, and the predictions file."""

import base64
import csv
import io
import json
import re
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from markdown_it import MarkdownIt
from matplotlib.figure import Figure
from rapidfuzz.distance import Levenshtein
from scipy.stats import bootstrap

import hpcdl as api
from hpcdl.monitor.records import History
from hpcdl.study import figures
from hpcdl.study.predictions import write_predictions
from tests.study.test_crossval import TINY, column, rows_of
from tests.support import blobs, hpcdl, refusal, succeeded, write_dataset

NASTY = "=<script>alert(1)</script> | *a_b* $\\frac{x$ & 50% [1](x) #~^ é"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.charts = set(), [], {}
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            source = dict(attributes)["src"].removeprefix("data:image/svg+xml;base64,")
            svg = ElementTree.fromstring(base64.b64decode(source))
            self.charts[dict(attributes)["alt"]] = [text.strip() for text in svg.itertext()]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Subjects differ in how noisy they are, so resampling steps would give too narrow a range."""
    folder, classes = tmp_path_factory.mktemp("report"), ["$\\frac{x$", "=1+1", NASTY]
    with api.ShardWriter(folder / "nights", classes=classes) as writer:
        for index in range(12):
            x, y = blobs(100, index)
            y[: 5 * index] = 0
            writer.append_recording(x, y, group=f"{NASTY}{index}", source=f"@{index}<b>\r=1")
    overrides = {"validation.fraction": 0.2, "train.epochs": 2}
    api.crossval(TINY, folder / "nights", folder / "study", folds=2, seeds=2, overrides=overrides)
    for path in folder.glob("study/*/events.jsonl"):  # as runs of earlier versions are
        path.write_text(re.sub('.*"event":"load".*\n', "", path.read_text()))
    return folder / "study"


def test_intervals_are_a_bootstrap_over_groups_and_the_spread_is_over_seeds(study):
    facts, rows = json.loads(api.report(study, format="json")), rows_of(study / "predictions.csv")
    hits, groups = column(rows, "truth") == column(rows, "prediction"), column(rows, "group")
    by_seed = [hits[column(rows, "seed") == seed].mean() for seed in "01"]
    by_group = [hits[groups == each].mean() for each in sorted({*groups})]
    assert (facts["test"]["samples"], facts["resampled"]) == (1200, {"groups": 12})
    assert facts["test"]["accuracy"] == pytest.approx(np.mean(by_seed))
    assert facts["seed_deviation"]["accuracy"] == pytest.approx(np.std(by_seed, ddof=1))
    assert [each["accuracy"] for each in facts["by_group"].values()] == pytest.approx(by_group)
    low, high = bootstrap([by_group], np.mean, method="percentile", rng=1).confidence_interval
    assert facts["intervals"]["accuracy"] == pytest.approx([low, high], abs=(high - low) / 20)


def test_a_lone_run_has_intervals_while_its_test_data_is_there(tmp_path, data):
    x, y = blobs(3000, 5)
    y[::5] = 0
    order = np.argsort(y)
    test = write_dataset(tmp_path / "test", x[order], y[order])
    recorded = api.train(TINY, data / "train", tmp_path / "run", test=test, quiet=True)["test"]
    facts, share = json.loads(api.report(tmp_path / "run", format="json")), recorded["accuracy"]
    assert facts["test"] == recorded
    binomial = 2 * 1.96 * (share * (1 - share) / 3000) ** 0.5
    assert np.ptp(facts["intervals"]["accuracy"]) == pytest.approx(binomial, 0.15)

    shutil.rmtree(test)
    write_dataset(test, *blobs(3000, 6))
    text = api.report(tmp_path / "run")
    assert f" {share:.3f} " in text
    assert re.search("no intervals: .* is not the data that it was tested on", text)

    api.train(TINY, data / "train", tmp_path / "tuned", valid=test, quiet=True)
    assert "tuned (validation)" in api.report(tmp_path / "tuned")
    (tmp_path / "tuned/summary.json").unlink()
    with pytest.raises(api.UserError, match="has not finished"):
        api.report(tmp_path / "tuned")


def test_names_stay_text_in_every_format(study, monkeypatch):
    monkeypatch.setattr("hpcdl.study.pooling.RESAMPLES", 100)

    def report(form):
        return api.report(study, study / "fold-0-seed-0", format=form, names=[NASTY, "--\x1b\nx"])

    facts = json.loads(report("json"))
    cell = "{:.3f} ± {:.3f} ({:.3f}, {:.3f})".format(
        facts[0]["test"]["kappa"],
        facts[0]["seed_deviation"]["kappa"],
        *facts[0]["intervals"]["kappa"],
    )
    assert cell.replace("±", "+/-") in report("table")
    assert "--\\x1b\\nx" in report("table")

    rendered = Page(MarkdownIt().enable("table").render(report("markdown")))
    assert rendered.tags == {"table", "thead", "tbody", "tr", "th", "td", "p"}
    assert {NASTY, cell} <= {*rendered.texts}

    first, _ = csv.DictReader(io.StringIO(report("csv")))
    assert first["name"] == f"'{NASTY}"
    assert [float(first[f"kappa_{end}"]) for end in ("low", "high")] == facts[0]["intervals"][
        "kappa"
    ]

    assert (
        r"{=\textless{}script\textgreater{}alert(1)\textless{}/script\textgreater{} \textbar{} "
        r"*a\_b* \$\textbackslash{}frac\{x\$ \& 50\% [1](x) "
        r"\#\textasciitilde{}\textasciicircum{} é}"
    ) in report("latex")

    page = Page(report("html"))
    assert not page.tags & {"script", "b", "a", "link"}
    assert {NASTY, f"{NASTY}3", "=1+1", cell} <= {*page.texts}
    (night,) = (texts for title, texts in page.charts.items() if "recording" in title)
    assert "$\\frac{x$" in night
    assert {"Training loss", "Validation accuracy"} <= {*page.charts}
    assert "The workers' load was not recorded." in page.texts

    row = rows_of(study / "predictions.csv")[0]
    assert all(row[name].startswith("'") for name in ("source", "group"))
    assert {*column(rows_of(study / "predictions.csv"), "truth")} == {
        "$\\frac{x$",
        "'=1+1",
        f"'{NASTY}",
    }


def test_the_page_shows_the_workers_load_of_a_resumed_run(tmp_path, study):
    def load(seconds, samples, interval=5):
        times = {
            "compute_seconds": 0.6 * interval,
            "data_seconds": interval / 10,
            "score_seconds": 0,
        }
        workers = [
            {"rank": 1, "samples": samples, "distance": samples / 100, **times},
            {"rank": 2, "samples": 0, "distance": None, **times},
        ]
        fields = {"seconds": seconds, "interval": interval, "server_busy": 0.25, "workers": workers}
        return json.dumps({"event": "load", "time": 0, **fields}) + "\n"

    run = shutil.copytree(study / "fold-0-seed-0", tmp_path / "run")
    lines = load(5, 500), load(10, 999), '{"event": "lo\n', load(9, 800, 4), load(9, 0, 0)
    (run / "events.jsonl").write_text((run / "events.jsonl").read_text() + "".join(lines))

    def drawn(draw):
        axes = Figure().add_subplot()
        draw([History(run)], axes)
        return axes

    rates, distances = (
        drawn(each).lines[0] for each in (figures.worker_rates, figures.worker_distances)
    )
    assert rates.get_xydata()[:4].tolist() == [[0, 100], [5, 100], [5, 200], [9, 200]]
    assert distances.get_ydata()[:4].tolist() == [5, 5, 8, 8]
    widths = [bar.get_width() for bar in drawn(figures.time_shares).patches[::2]]
    assert widths == pytest.approx([0.6, 0.1, 0, 0.3])

    succeeded(hpcdl("report", run, "-o", tmp_path / "page.HTML"))
    page = Page((tmp_path / "page.HTML").read_text())
    assert "rank 2" in page.charts["Where the time went"]
    assert "rank 1" in page.charts["Each worker's distance from the centre"]
    assert "The server was busy for 25% of the time." in page.texts
    assert "Give --format" in refusal(hpcdl("report", run, "-o", tmp_path / "page.pdf"))


def test_speech_pools_folds_whose_alphabets_differ(tmp_path, random, monkeypatch):
    monkeypatch.setattr("hpcdl.study.pooling.RESAMPLES", 100)
    texts = ["ab <b>", "ba", "a b", "abz", "b", "bb a"]
    with api.ShardWriter(tmp_path / "data") as writer:
        for index, text in enumerate(texts):
            writer.append_utterance(random.normal(size=(9 + index, 4)), text, group=index // 2)
    result = api.crossval(TINY, tmp_path / "data", tmp_path / "study", folds=3, quiet=True)
    rows = rows_of(tmp_path / "study/predictions.csv")
    assert sorted(column(rows, "truth")) == sorted(texts)
    edits = sum(Levenshtein.distance(row["truth"], row["prediction"]) for row in rows)
    assert result["test"]["cer"] == edits / len("".join(texts))
    page = Page(api.report(tmp_path / "study", format="html"))
    assert rows[0]["truth"] in "".join(page.texts)
    assert "b" not in page.tags

    model, x = api.load(tmp_path / "study/fold-0-seed-0"), random.normal(size=(6, 4))
    spelt = torch.tensor([model.classes.index(each) + 1 for each in model.predict(x)[0]])
    scores = torch.tensor(model.outputs(x)).log_softmax(1)
    loss = torch.nn.functional.ctc_loss(scores, spelt, [6], [len(spelt)], reduction="sum")
    assert model.probabilities(x)[0, 0] == pytest.approx(np.exp(-loss.item()), 1e-4)


def test_predictions_have_what_is_known_of_each_sample(tmp_path):
    x, y = blobs(1500)
    names = np.array(["cat", "dog", "fox", "bee"])
    write_dataset(tmp_path / "train", x, names[y])
    api.train(TINY, tmp_path / "train", tmp_path / "run", quiet=True)
    with api.ShardWriter(tmp_path / "known") as writer:  # with a class that the model lacks
        writer.append(x[:1100], names[y[:1100] + 1], group=np.arange(1100) % 7, source="a")
        writer.append(x[1100:], names[y[1100:] + 1], group="g", source="b")
    write_dataset(tmp_path / "new", x[:2])
    model = api.load(tmp_path / "run")
    assert write_predictions(model, [tmp_path / "known", tmp_path / "new"], tmp_path / "p") == 1502

    rows = rows_of(tmp_path / "p")
    assert list(rows[0])[:5] == ["source", "group", "position", "truth", "prediction"]
    places = [tuple(row.values())[:3] for row in (rows[1099], rows[1100], rows[1501])]
    assert places == [("a", "0", "1099"), ("b", "g", "0"), ("arrays", "", "1")]
    assert list(column(rows, "truth")) == [*names[y + 1], "", ""]
    assert list(column(rows[:1500], "prediction")) == list(model.predict(x))
    chances = np.transpose([column(rows[:1500], f"probability_{n}", float) for n in names[:3]])
    assert chances == pytest.approx(torch.tensor(model.outputs(x)).softmax(1).numpy(), 1e-4)
