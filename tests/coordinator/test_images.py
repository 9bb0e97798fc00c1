"""SmolVLM with its real weights, through the official clients, about pictures that are drawn here."""

import json
from pathlib import Path

import openai
import pandas as pd
import pictures
import pytest
import typesafe_sdk as sdk
from duoscore.coordinator import Client
from duoscore.protocol.checkpoints.folder import locate
from pictures import drawing, file_of
from services import serving

CIRCLE, SQUARE = drawing("circle", "red"), drawing("square", "blue")
# Its own settings make 17 tiles of 512 pixels, which take a minute of a CPU.
ONE_SMALL_TILE = {
    "preprocessor_config.json": {"do_image_splitting": False, "max_image_size": {"longest_edge": 256}},
    "processor_config.json": {"image_seq_len": 16},
}
COLOUR = {"type": "choice", "instructions": "What colour is the shape?", "criteria": {"red": None, "blue": None}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smolvlm")
    for file in Path(locate(pictures.SMOL_VLM)).iterdir():
        if file.name in ONE_SMALL_TILE:
            (folder / file.name).write_text(json.dumps(json.loads(file.read_text()) | ONE_SMALL_TILE[file.name]))
        else:
            (folder / file.name).symlink_to(file)
    return folder


@pytest.fixture(scope="module")
def served(folder):
    with serving("--target", folder, "--device", "cpu", "--max-images", 2) as served:
        yield served


def test_the_official_client_sends_an_image_unchanged(served):
    options = {"api_key": "none", "retry": sdk.RetryPolicy(max_retries=0), "timeout": 120}
    with sdk.TypeSafeClient(base_url=served.url, **options) as client:
        questions = {"colour": sdk.Choice(instructions=COLOUR["instructions"], criteria=COLOUR["criteria"])}
        response = client.system_one(state=sdk.Image(file_of(SQUARE)), questions=questions)
    assert response.raw_http_response.request.headers["content-type"].startswith("multipart/form-data")
    assert response.answers["colour"].choice == "blue"


def test_a_table_of_images_is_answered_and_a_chat_equals_transformers(served, folder, tmp_path):
    (tmp_path / "circle.png").write_bytes(file_of(CIRCLE))
    table = pd.DataFrame({"photo": [file_of(CIRCLE), b"GIF89a", str(tmp_path / "circle.png")]})
    with Client(served.endpoint) as duo:
        results = duo.score_table(table, {"colour": COLOUR}, image="photo")
        # The table's two circles were asked once, and a state is kept when it is seen a second time.
        duo.score("", {"colour": COLOUR}, images=[file_of(CIRCLE)])
        again = duo.score("", {"colour": COLOUR}, images=[file_of(CIRCLE)])
    assert results["colour"].tolist()[::2] == ["red", "red"]
    assert results["error"][1].startswith("images.0: ")
    assert again.optimization.k_route.computed_images == 0

    text = {"type": "text", "text": "What colour is the shape?"}
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0) as client:
        messages = [{"role": "user", "content": [pictures.part(CIRCLE), text]}]
        chat = client.chat.completions.create(
            model="duoscore", messages=messages, max_tokens=1, logprobs=True, top_logprobs=5
        )
    oracle = pictures.Oracle(folder)
    turns = [{"role": "user", "content": [{"type": "image"}, text]}]
    inputs = oracle.inputs(oracle.processor.apply_chat_template(turns, add_generation_prompt=True), [CIRCLE])
    assert chat.usage.prompt_tokens == inputs["input_ids"].shape[1]
    tops = [each.logprob for each in chat.choices[0].logprobs.content[0].top_logprobs]
    assert tops == pytest.approx(oracle.logits(inputs).log_softmax(0).topk(5).values.tolist(), abs=1e-4)


REQUEST = json.dumps({"state": "<a>", "questions": {"q": COLOUR}, "assets": {"<a>": {"type": "image", "part": "a"}}})


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([("a", b"x")], "a part named `request`"),
        ([("request", "[]")], "request: a request is an object"),
        ([("request", REQUEST)], "assets.<a>: the body has no part 'a'"),
        ([("request", REQUEST), ("a", b"x"), ("a", b"y")], "the part 'a' twice"),
        ([("request", REQUEST), ("a", b"x"), ("b", b"y")], "no asset names the part 'b'"),
        ([("request", REQUEST), *((name, b"x") for name in "abc")], "limit of 2 images"),
        ([("request", REQUEST), ("a", b"x")], "assets.<a>: it is no PNG"),
    ],
)
def test_a_wrong_multipart_body_is_refused(served, parts, cause):
    response = served.http.post("/v1/systemone", files=parts)
    assert response.status_code == 400 and cause in response.json()["detail"]


@pytest.mark.parametrize(
    ("boundary", "body"),
    [
        ("", b"{}"),
        ("; boundary=b", b"{}"),
        ("; boundary=b", b'--b\r\nContent-Disposition: form-data; name="request"\r\n\r\n{'),
    ],
)
def test_a_body_that_is_not_multipart_is_refused(served, boundary, body):
    response = served.http.post(
        "/v1/systemone", content=body, headers={"content-type": f"multipart/form-data{boundary}"}
    )
    assert response.status_code == 400 and "multipart" in response.json()["detail"]
