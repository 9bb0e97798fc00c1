"""Files whose rows are classified or reranked, and are asked no questions."""

import csv
import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from duoscore.coordinator.commands.cli import app
from duoscore.coordinator.commands.display import show_reply
from duoscore.coordinator.commands.request_options import RequestOptions
from duoscore.coordinator.runs.score import with_implied_kind
from duoscore.coordinator.tables import Source
from duoscore.coordinator.tables.result_tables import ResultTable
from duoscore.protocol.errors import StartupError
from duoscore.protocol.settings import Settings
from rich.console import Console
from services import QUESTIONS, line, run
from typer.testing import CliRunner

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.csv").write_text("id,Text,stars,label\n1,tiny,5,=short\n2,,4,long\n3,lengthy,3,long\n")
    Path("q.json").write_text(json.dumps(QUESTIONS))


@pytest.fixture
def asked(read):
    """The request of each row under `--kind`, or its error."""

    def asked(kind, content, name="in.csv", **options):
        rows = read(content, name, None, options=RequestOptions({"_kind": kind}), **options)
        return [str(row.error) if row.error else json.loads(row.line) for row in rows]

    return asked


def test_a_column_sets_an_option_of_its_kind_unless_the_model_reads_it(asked):
    table = b"query,document,Instruction,top n\nq,d,Be fair.,1\nq,d,,\n"
    pair = {"query": "q", "documents": ["d"], "_kind": "rerank"}
    assert asked("rerank", table) == [pair | {"instruction": "Be fair.", "top_n": 1}, pair]
    first, _ = asked("rerank", table, state=["instruction", "document"])
    assert first == pair | {"query": "Be fair.", "top_n": 1}
    (row,) = asked("classify", b'{"review": "a", "max_tokens_per_doc": 5.0}', "in.jsonl")
    assert row == {"input": "a", "max_tokens_per_doc": 5, "_kind": "classify"}


def table(name):
    return list(csv.DictReader(io.StringIO(Path(name).read_text("utf-8-sig"))))


def refusal(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)))
    assert done.exit_code == 2, done.output
    return done.stderr


@pytest.mark.parametrize(
    ("content", "name", "state"),
    [
        (b"Text,stars\n007,5\n", "in.csv", []),
        (b"review\n007\n", "in.csv", ["review"]),
        (b"text,review\nno,007\n", "in.csv", ["review"]),
        (b'{"review": "007"}', "in.jsonl", []),
        (b'[{"input": "007", "stars": NaN}]', "in.json", []),
    ],
)
def test_a_classifier_reads_the_named_column_or_the_only_one(asked, content, name, state):
    assert asked("classify", content, name, state=state) == [{"input": "007", "_kind": "classify"}]


def test_a_reranker_reads_the_query_and_the_document_in_any_order(asked):
    expected = [{"query": "q", "documents": ["d"], "_kind": "rerank"}]
    assert asked("rerank", b"passage,Query\nd,q\n") == asked("rerank", b"a,b\nd,q\n", state=["b", "a"]) == expected


@pytest.mark.parametrize(
    ("kind", "state"), [("classify", []), ("embed", ["a", "b"]), ("rerank", []), ("rerank", ["a"])]
)
def test_columns_are_never_guessed(asked, kind, state):
    with pytest.raises(StartupError, match=r"with --state .* 'a', 'b'"):
        asked(kind, b"a,b\nx,y\n", state=state)


def test_a_classifier_reads_a_pair(asked):
    expected = [{"input": {"text": "p", "text_pair": "h"}, "_kind": "classify"}]
    assert asked("classify", b"text_pair,text\nh,p\n") == asked("classify", b"a,b\nh,p\n", state=["b", "a"]) == expected


def test_a_regression_models_table_has_its_values():
    result = {"label": "cost", "probs": [7.5, -2.0], "logits": [7.5, -2.0]}
    model = {"labels": ["cost", "days"], "results": [result], "regression": True}
    (results := ResultTable(io.BytesIO())).add({"status": "ok", "line": 2, "id": None, "K": model})
    (group,) = results.arrow_groups()
    assert group.to_pylist() == [{"line": 2, "value.cost": 7.5, "value.days": -2.0, "error": None}]


def test_a_column_may_hold_lists(asked):
    pq.write_table(pa.table({"messages": [CHAT]}), "chats.parquet")
    assert asked("classify", Path("chats.parquet").read_bytes(), "in.parquet")[0]["messages"] == CHAT
    as_json, as_python = asked("rerank", b'query,documents\nq,"[""a"", ""b""]"\nq,"[\'a\', \'b\']"\n')
    assert as_json["documents"] == ["a", "b"] and as_python.startswith("documents: not a JSON list")
    assert asked("classify", b"text\n[1]\n")[0]["input"] == "[1]"


def test_a_json_row_with_documents_is_a_whole_request(asked):
    row = {"query": "q", "documents": ["a", "b"], "top_n": 1}
    assert asked("rerank", json.dumps(row).encode(), "in.jsonl") == [row | {"_kind": "rerank"}]


def test_a_csv_is_classified_into_a_table_whose_labels_stay_text(stage):
    stage.set("classifier")
    command = ["score", "in.csv", *stage.arguments, "--kind", "classify", "-o", "out.csv"]
    assert run(*command).returncode == 1
    short, empty, long = table("out.csv")
    assert list(short) == ["line", "id", "label", "label.p.=short", "label.p.long", "gold.label", "error"]
    assert (short["label"], short["gold.label"], long["label"], long["id"]) == ("'=short", "'=short", "long", "3")
    assert float(long["label.p.long"]) == pytest.approx(0.8808, abs=1e-4) and "nothing in 'Text'" in empty["error"]
    assert "a table of results" in refusal("score", "out.csv", *stage.arguments, "--kind", "classify")


def test_pairs_resume_only_with_the_same_options(stage):
    Path("in.csv").write_text("id,query,document\n" + "".join(f"{n},q,{'d' * n}\n" for n in range(1, 6)))
    command = ["score", "in.csv", *stage.arguments, "--kind", "rerank", "-o", "out.jsonl", "--resume"]
    options = ["--instruction", "Prefer prose.", "--max-tokens-per-doc", 4]
    assert run(*command, *options).returncode == 0
    out = Path("out.jsonl")
    out.write_bytes(b"".join(out.read_bytes().splitlines(keepends=True)[:3])[:-9])
    assert "--instruction (Prefer prose., now none); --max-tokens-per-doc (4, now none)" in refusal(*command)
    stage.clear("started")
    assert run(*command, *options).returncode == 0
    scores = [json.loads(row)["Duo"]["results"][0]["relevance_score"] for row in out.read_bytes().splitlines()]
    assert (scores, list(filter(None, stage.started()))) == ([0.002, 0.004, 0.006, 0.008, 0.008], []), "all are stored"


def test_requests_of_both_kinds_become_a_table_and_bars(stage):
    stage.set("classifier")
    requests = [
        {"_kind": "rerank", "query": "[/b] Which?", "documents": ["a", "\x1b[2Jlonger"]},
        {"_kind": "classify", "input": ["tiny", "lengthy"]},
        {"_kind": "classify", "messages": CHAT},
    ]
    lines = [json.dumps(request).encode() for request in requests]
    Path("in.jsonl").write_bytes(b"\n".join(lines))
    assert run("score", "in.jsonl", *stage.arguments, "-o", "out.parquet").returncode == 0
    ranked, texts, chat = pq.read_table("out.parquet").to_pylist()
    assert (ranked["relevance_score"], [rank["index"] for rank in json.loads(ranked["ranking"])]) == (0.02, [1, 0])
    assert ([each["label"] for each in json.loads(texts["classes"])], chat["label"]) == (["=short", "long"], "=short")

    console = Console(file=io.StringIO(), width=100)
    for request, reply in zip(lines, run("score", "in.jsonl", *stage.arguments).stdout.splitlines(), strict=True):
        console.print(show_reply(1, request, reply, 100))
    shown = console.file.getvalue()
    places = [shown.index(text) for text in ("[/b] Which?", r"1: \x1b[2Jlonger", "0: a", "tiny", "lengthy", "Hi")]
    assert places == sorted(places)


def test_a_model_that_would_refuse_every_row_stops_the_run(stage):
    done = run("score", "in.csv", *stage.arguments, "--kind", "classify", "-o", "out.csv")
    assert (done.returncode, b"--kind classify: the model cannot" in done.stderr) == (2, True)
    stage.set("classifier")
    done = run("score", "in.csv", *stage.arguments, "--questions", "q.json", "--state", "text", "-o", "out.csv")
    assert (done.returncode, b"answers no questions" in done.stderr, list(Path().glob("out*"))) == (2, True, [])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--kind classify"),
        (["--kind", "classify", "--questions", "q.json"], "leave out either"),
        (["--kind", "classify", "--instruction", "a"], "--instruction needs --kind rerank"),
        (["--max-tokens-per-doc", "9", "--questions", "q.json"], "cannot go with --questions"),
        (["--kind", "classify", "--prompt-order", "question-first"], "--prompt-order: classify does not take it"),
    ],
)
def test_flags_that_do_not_fit_are_refused_before_the_models_load(stage, flags, message):
    assert message in refusal("score", "in.csv", *stage.arguments, *flags) and not stage.pids()


@pytest.mark.parametrize(
    ("architecture", "labels", "content", "kind"),
    [
        ("BertForSequenceClassification", 2, b"text\nfine\n", "classify"),
        ("BertForSequenceClassification", 2, b'{"text": "fine"}', "classify"),
        ("BertForSequenceClassification", 2, line(), None),
        ("BertForSequenceClassification", 1, b"query,text\nq,d\n", None),
        ("LlamaForCausalLM", 2, b"text\nfine\n", None),
    ],
)
def test_only_a_classifier_with_several_labels_needs_no_kind(tmp_path, architecture, labels, content, kind):
    config = {"architectures": [architecture], "id2label": {n: f"LABEL_{n}" for n in range(labels)}}
    Path("config.json").write_text(json.dumps(config))
    Path("input").write_bytes(content)
    assert with_implied_kind(Source(Path("input")), Settings(target=tmp_path), None).options.kind == kind


def test_an_embedding_model_needs_no_kind():
    settings = Settings(target="sentence-transformers/all-MiniLM-L6-v2")
    assert with_implied_kind(Source(Path("in.csv")), settings, None).options.kind == "embed"
