"""The Docker image, run as docs/docker.md and docs/reax.md say. `make test-image` builds it and runs these."""

import csv
import functools
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import REQUEST, Worker, shares

IMAGE, DOCKER = os.environ.get("DUO_TEST_IMAGE"), os.environ.get("DOCKER", "docker")
ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(not IMAGE, reason="run `make test-image`")


@pytest.fixture(scope="module")
def models(checkpoints, tmp_path_factory):
    """A folder that the image's user can read."""
    folder = tmp_path_factory.mktemp("models")
    for name, checkpoint in (("k", "qwen3_5"), ("u", "d3:causal")):
        shutil.copytree(checkpoints(checkpoint), folder / name)
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
    return folder


def run(options, arguments, entrypoint=None, input=None):
    """What a container with no network prints."""
    output = functools.partial(subprocess.check_output, text=True)
    if DOCKER != "buildah":
        options = [*options, "--network=none", "--read-only", "--tmpfs=/tmp", "--cap-drop=ALL"]
        options += [f"--entrypoint={entrypoint}"] if entrypoint else []
        return output([DOCKER, "run", "--rm", "-i", *options, IMAGE, *arguments], input=input)
    # buildah runs a command in a chroot. It neither uses the image's entry point nor takes the network away.
    (own,) = json.loads(output([DOCKER, "inspect", IMAGE]))["OCIv1"]["config"]["Entrypoint"]
    container = output([DOCKER, "from", IMAGE]).strip()
    try:
        command = ["unshare", "--net", DOCKER, "run", *options, container, "--", entrypoint or own, *arguments]
        return output(command, input=input)
    finally:
        output([DOCKER, "rm", container])


def test_it_scores_a_file_as_its_own_user_and_as_the_host_does(models, tmp_path):
    tmp_path.chmod(0o777)
    (tmp_path / "rows.csv").write_text("id,text\n1,The seed trays are late.\n2,Thank you.\n")
    (tmp_path / "questions.json").write_text(json.dumps(REQUEST["questions"]))
    files = ["/data/rows.csv", "--questions=/data/questions.json", "--state=text", "-o", "/data/out.csv"]
    mounts = [f"--volume={models}:/models:ro", f"--volume={tmp_path}:/data"]
    run(mounts, ["score", *files, "--target=/models/k", "--target-format=chat"])
    with (tmp_path / "out.csv").open() as file, Worker(str(models / "k"), target_format="chat") as host:
        scored = [float(row["late"]) for row in csv.DictReader(file)]
        replies = [host.score(REQUEST, state=text) for text in ("The seed trays are late.", "Thank you.")]
    assert scored == pytest.approx([reply["K"]["answers"]["late"]["noul"] for reply in replies], abs=1e-4)
    assert run([], ["-u"], "id").strip() == "10001"


def test_the_backend_for_reax_answers_in_an_empty_environment_and_as_any_user(models, monkeypatch):
    (backend,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/reax.md").read_text(), re.DOTALL)
    environment = ["-i", "PATH=/usr/bin:/bin", "HOME=/tmp", "DUO_ISOLATED=1", "HF_HUB_OFFLINE=1"]
    environment += ["REAX_PART_G=/models/k", "REAX_PART_Q=/models/u"]
    options = [f"--volume={models}:/models:ro", "--user=1234:1234"]
    line = json.dumps(REQUEST | {"_kind": "concurrent", "_opt": "plain"}) + "\n"
    ready, reply = map(json.loads, run(options, [*environment, "python3", "-c", backend], "env", line).splitlines())
    monkeypatch.setenv("REAX_PART_G", str(models / "k"))
    monkeypatch.setenv("REAX_PART_Q", str(models / "u"))
    with Worker(None) as host:
        assert shares(reply["Duo"]) == pytest.approx(shares(host.score(REQUEST)["Duo"]), abs=1e-4)
    assert (ready["ready"], reply["Duo"]["model"], reply["optimization"]["name"]) == (True, "reax13", "best")
