"""The server, on loopback. Most tests call its app in this process."""

import asyncio
import json
import logging
import re
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import uvicorn
from fastapi.testclient import TestClient

from flagprompt import (
    DoubtOptions,
    FlagpromptError,
    PromptOptions,
    ScoringOptions,
    create_app,
    export_onnx,
    fit,
    load_run,
    load_task,
    serve,
    zero_shot,
)
from flagprompt.predictors.runs.manifest import FORMAT
from launching import started
from samples import OFFICIAL, TEXTS, choice_task, reviews, sentiment

EXACT, UNCALIBRATED = ScoringOptions(precision="fp32"), PromptOptions(calibrate=False)
STORED = Path(__file__).parents[1] / "stored"
SECRET = "my card number is 4111"


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv("FLAGPROMPT_TOKEN", raising=False)


@pytest.fixture
def predictor(tiny):
    return zero_shot(sentiment(), tiny("bert"), UNCALIBRATED, EXACT)


def post(app, inputs, **settings):
    return TestClient(app).post("/predict", json={"inputs": inputs}, **settings)


def assert_same(answers, printed):
    for answer, line in zip(answers, map(json.loads, printed.splitlines()), strict=True):
        assert answer.pop("probabilities", {}) == pytest.approx(line.pop("probabilities", {}), abs=1e-5)
        assert answer.pop("label") == pytest.approx(line.pop("label"), abs=1e-5)
        assert answer == line


class Held:
    """Notes each batch's texts, and holds up scoring until it is `open`."""

    def __init__(self, predictor):
        self.batches, self.open, self.predict = [], threading.Event(), predictor.predict
        predictor.predict = self

    def __call__(self, rows):
        self.batches.append([row.fields["text"] for row in rows])
        assert self.open.wait(30)
        return self.predict(rows)


def behind_a_slow_batch(app, held, requests):
    """The responses to requests that arrive, in order, while another is being scored."""

    async def send():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as client:
            pending = []
            for inputs in requests:
                pending.append(asyncio.create_task(client.post("/predict", json={"inputs": inputs})))
                await asyncio.sleep(0.01)
            assert (await client.get("/health")).status_code == 200
            held.open.set()
            return await asyncio.gather(*pending)

    return asyncio.run(send())


@pytest.mark.parametrize(
    "run", [path.with_suffix("") for path in sorted(STORED.glob(f"format-{FORMAT}/*.jsonl"))], ids=lambda p: p.name
)
def test_the_answers_are_what_predict_prints(cli, write, run):
    texts = [*TEXTS, " ", "very " * 9000, "café \u2028 [MASK]"]
    data = write("rows.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in texts))
    words, predictor = ["predict", "--run", run, "--data", data, "--precision", "fp32"], load_run(run, EXACT)
    app = create_app(predictor)
    assert_same(post(app, texts).json(), cli(*words).out)
    predictor.doubt = DoubtOptions(abstain=True, min_confidence=0.99)
    rows = [{"text": text, "id": 7} for text in texts]
    assert_same(post(app, rows).json(), cli(*words, "--abstain", "--min-confidence", 0.99).out)
    assert post(app, []).json() == []


@pytest.mark.parametrize(
    "name", ["copa", "multirc", *(pytest.param(name, marks=pytest.mark.slow) for name in ("rte", "wsc", "record"))]
)
def test_a_benchmarks_rows(cli, write, tiny, tmp_path, name):
    zero_shot(load_task(name), tiny("roberta"), PromptOptions(pattern=0, calibrate=False)).save(tmp_path / "run")
    data, app = write("rows.jsonl", OFFICIAL[name][1]), create_app(load_run(tmp_path / "run", EXACT))
    printed = cli("predict", "--run", tmp_path / "run", "--data", data, "--precision", "fp32").out
    assert_same(post(app, [*map(json.loads, data.read_text().splitlines())]).json(), printed)
    for wrong in ("a text", {}, {"premise": [], "passage": 1, "qas": 1, "text": None, "target": 1}):
        refused = post(app, [wrong])
        assert (refused.status_code, refused.json()["detail"][:11]) == (422, "inputs[0]: ")


def test_a_regression(cli, write, tiny, tmp_path):
    zero_shot(task := load_task("stsb"), tiny("bert"), PromptOptions(pattern=0)).save(tmp_path / "run")
    data = write("rows.jsonl", json.dumps(row := dict.fromkeys(task.fields, "the cat")))
    printed = cli("predict", "--run", tmp_path / "run", "--data", data).out
    assert_same(post(create_app(tmp_path / "run"), [row]).json(), printed)


def test_requests_that_arrive_together_share_a_batch_and_get_their_own_answers(predictor):
    requests = [TEXTS[:1], TEXTS[1:3], TEXTS[3:4], TEXTS[4:]]
    expected = [[each.probabilities["positive"] for each in predictor.predict(texts)] for texts in requests]
    app, held = create_app(predictor), Held(predictor)
    for response, own in zip(behind_a_slow_batch(app, held, requests), expected, strict=True):
        assert [answer["probabilities"]["positive"] for answer in response.json()] == pytest.approx(own, abs=1e-5)
    assert held.batches == [TEXTS[:1], TEXTS[1:]]


def test_a_full_queue_gets_503_and_then_recovers(predictor):
    app, held = create_app(predictor, max_queue=3), Held(predictor)
    responses = behind_a_slow_batch(app, held, [["a"], ["b", "c"], ["d", "e"], ["f"], ["g"]])
    assert [response.status_code for response in responses] == [200, 200, 503, 200, 503]
    assert (responses[2].headers["Retry-After"], "queue is full" in responses[2].text) == ("1", True)
    assert post(app, ["a", "b", "c"]).status_code == 200


def test_a_row_that_cannot_be_scored_fails_only_its_own_request(tiny):
    predictor = zero_shot(choice_task(), tiny("bert"), options=EXACT)
    app, held = create_app(predictor), Held(predictor)
    good, bad = ({"text": "the cat was wet", "options": options} for options in (["rain", "food"], ["rain", "☃"]))
    responses = behind_a_slow_batch(app, held, [[good], [good], [good, bad], [good], [good]])
    assert [response.status_code for response in responses] == [200, 200, 422, 200, 200]
    assert responses[2].json() == {"detail": "inputs[1]: the model's tokenizer can't spell the answer '☃'"}


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "not valid JSON"),
        (b'{"inputs": ["a"', 400, "not valid JSON"),
        (b'{"inputs": ["\xff"]}', 400, "UTF-8"),
        (b'{"inputs": [{"a": ' + b"[" * 9000, 400, "not valid JSON"),
        (b'["a"]', 422, "Expected `object`, got `array`"),
        (b'{"text": "a"}', 422, "unknown field `text`"),
        (b'{"inputs": "a"}', 422, "got `str` - at `$.inputs`"),
        (b'{"inputs": ["a", null]}', 422, "got `null` - at `$.inputs[1]`"),
        (b'{"inputs": [{"body": "a"}]}', 422, "inputs[0]: expected a text under 'text'"),
        (b'{"inputs": ["a", {"text": 5}]}', 422, "inputs[1]: expected a text under 'text'"),
        (b'{"inputs": ["a", "b", "c", "d"]}', 413, "more than 3 rows"),
        (b" " * 10_001, 413, "more than 10,000 bytes"),
        ([b" " * 6000] * 2, 413, "more than 10,000 bytes"),  # with no declared length
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_body_gets_its_cause_and_is_never_scored(predictor, body, status, cause):
    app, held = create_app(predictor, max_body=10_000, max_queue=3), Held(predictor)
    response = TestClient(app).post("/predict", content=body if isinstance(body, bytes) else iter(body))
    assert (response.status_code, held.batches) == (status, [])
    assert cause in response.json()["detail"]


def test_a_body_that_stalls_gets_408(predictor, monkeypatch):
    async def stalling():
        yield b'{"inputs":'
        await asyncio.sleep(30)

    monkeypatch.setattr("flagprompt.serving.app._SECONDS_FOR_A_BODY", 0.05)
    client = httpx.AsyncClient(transport=httpx.ASGITransport(create_app(predictor)), base_url="http://localhost")
    assert asyncio.run(client.post("/predict", content=stalling())).status_code == 408


def test_a_failure_is_logged_without_the_text(predictor, caplog):
    app = create_app(predictor)
    predictor.predict = lambda rows: {}[rows[0].fields["text"]]
    with caplog.at_level(logging.INFO):
        response = post(app, [SECRET])
    assert response.status_code == 500
    assert "KeyError at test_server.py" in caplog.text
    assert SECRET not in caplog.text + response.text


def test_scoring_shows_no_progress_and_no_warnings(predictor, monkeypatch, caplog):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr("rich.progress.Progress", None)
    assert post(create_app(predictor), ["very " * 900]).json()[0]["cut"]
    assert [record for record in caplog.records if record.name == "flagprompt"] == []


def test_the_models_are_loaded_before_the_first_request(tiny, tmp_path, monkeypatch):
    fit(sentiment(), reviews(), model=tiny("roberta"), embedding_model=tiny("bert"), save_dir=tmp_path)
    app = create_app(tmp_path)
    monkeypatch.setattr("flagprompt.models.base.Model.read_network", None)
    assert post(app, TEXTS).status_code == 200


def test_the_token(predictor, monkeypatch):
    monkeypatch.setenv("FLAGPROMPT_TOKEN", "sesame")
    app = create_app(predictor, max_body=30)
    for given in ("", "Bearer", "Bearer sesam", "Bearer sesame2", "Basic sesame", "Bearer sésame"):
        response = post(app, ["too long for the limit"], headers={"Authorization": given.encode()})
        assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert post(app, ["good"], headers={"Authorization": "Bearer sesame"}).status_code == 200
    assert TestClient(app).get("/health").json() == {"status": "ok"}
    schema = TestClient(app).get("/openapi.json")
    assert schema.json()["paths"]["/predict"]["post"]["security"] == [{"HTTPBearer": []}]
    assert "positive" not in schema.text


def test_the_openapi_page_needs_no_other_site_and_its_example_works(predictor):
    client = TestClient(create_app(predictor))
    links = re.findall(r'(?:src|href)="(.*?)"', client.get("/docs").text)
    assert len(links) > 1 and all(link.startswith("/") and client.get(link).is_success for link in links)
    body = client.get("/openapi.json").json()["paths"]["/predict"]["post"]["requestBody"]
    assert client.post("/predict", json=body["content"]["application/json"]["schema"]["examples"][0]).is_success


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1"])
def test_an_address_that_is_not_loopback_is_refused_without_a_token(cli, predictor, monkeypatch, host):
    monkeypatch.setattr("socket.socket", lambda *_: pytest.fail("a socket was opened"))
    words = ["serve", "--run", STORED / "format-2/auto", "--host", host]
    assert "needs a token; set FLAGPROMPT_TOKEN" in cli(*words, fails=True).err
    with pytest.raises(FlagpromptError, match="needs a token"):
        serve(predictor, host=host)
    monkeypatch.setenv("FLAGPROMPT_TOKEN", "")
    assert "FLAGPROMPT_TOKEN is empty" in cli(*words, fails=True).err


def test_what_cannot_work_is_refused_before_any_weights_load(cli, no_weights, monkeypatch):
    def error(*words):
        return cli("serve", "--run", STORED / "format-2/finetune", *words, fails=True).err

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "can't listen on port" in error("--port", taken.getsockname()[1])
    assert "port must be" in error("--port", 70000)
    assert "only with --abstain" in error("--min-confidence", 0.9)
    assert "leave out --min-fit" in error("--min-fit", 0.9, "--abstain")
    assert "cuda:99" in error("--device", "cuda:99", "--port", 0)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "pip install 'flagprompt[serve]'" in error()


def test_each_flag_reaches_the_server(cli, monkeypatch):
    calls = []
    monkeypatch.setattr("flagprompt.serving.serve", lambda *given, **named: calls.append((*given, named)))
    flags = "--host localhost --port 1 --max-body 2 --max-queue 3 --abstain --min-confidence 0.6 --min-fit 0.2"
    cli("serve", "--run", STORED / "format-2/auto", *f"{flags} --precision bf16 --device cpu --batch-size 4".split())
    [(predictor, named)] = calls
    assert named == {"host": "localhost", "port": 1, "max_body": 2, "max_queue": 3}
    assert predictor.doubt == DoubtOptions(abstain=True, min_confidence=0.6, min_fit=0.2)
    assert predictor.options == ScoringOptions(precision="bf16", device="cpu", batch_size=4)


@contextmanager
def connected(port, sent):
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        connection.sendall(sent)
        yield connection


def use_and_stop(port, predictor, terminate):
    """Good and bad requests, and then a SIGTERM while one is in hand."""
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30, trust_env=False) as client:
        answers = client.post("/predict", json={"inputs": TEXTS}).json()
        for answer, expected in zip(answers, predictor.predict(TEXTS), strict=True):
            assert answer["probabilities"] == pytest.approx(expected.probabilities, abs=1e-4)
        assert client.post("/predict", params={"text": SECRET}, content=SECRET).status_code == 400
        assert client.get("/health", headers={"Host": "rebound.example"}).status_code == 400

    head = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n"
    body = json.dumps({"inputs": [SECRET] * 300}).encode()
    with connected(port, head % 10**9) as huge:
        assert huge.recv(99).startswith(b"HTTP/1.1 413")
    with connected(port, head % 99) as leaving:
        assert leaving.recv(99).startswith(b"HTTP/1.1 100")
    with connected(port, head % len(body)) as in_hand:
        assert in_hand.recv(99).startswith(b"HTTP/1.1 100")
        terminate()
        with pytest.raises(ConnectionError):
            while True:  # until it takes no more
                with connected(port, b""):
                    threading.Event().wait(0.05)
        in_hand.sendall(body)
        status, _, content = in_hand.makefile("rb").read().partition(b"\r\n\r\n")
    assert (status.split()[1], len(json.loads(content))) == (b"200", 300)


def test_sigterm_finishes_the_request_in_hand_and_no_text_is_logged(cli, predictor, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "uvicorn")
    predictor.save(tmp_path / "run")
    clients, start = [], uvicorn.Server.startup

    async def start_with_a_client(server, sockets):
        await start(server, sockets)
        port = sockets[0].getsockname()[1]
        clients.append(pool.submit(use_and_stop, port, predictor, lambda: signal.raise_signal(signal.SIGTERM)))
        clients[0].add_done_callback(lambda _: setattr(server, "should_exit", True))  # in case it fails first

    monkeypatch.setattr(uvicorn.Server, "startup", start_with_a_client)
    with ThreadPoolExecutor(1) as pool:
        logged = cli("serve", "--run", tmp_path / "run", "--port", 0, "--precision", "fp32").err
    clients[0].result()
    assert "Shutting down" in logged and "card" not in logged and "Traceback" not in caplog.text


@pytest.mark.slow
def test_an_export_is_served_without_torch(tiny, tmp_path):
    predictor = fit(sentiment(), reviews(), model=tiny("roberta"), embedding_model=tiny("bert"), precision="fp32")
    export_onnx(predictor, tmp_path / "exported")
    hide = "import sys; sys.modules.update(dict.fromkeys(['torch', 'accelerate', 'peft', 'deepspeed', 'onnx_ir']))"
    words = [sys.executable, "-c", f"{hide}; from flagprompt.cli import main; main()", "serve", "--port", 0]
    with started([*words, "--run", tmp_path / "exported"], tmp_path / "log") as job:
        job.wait_for("/docs")
        port = int(re.search(r"serving on http://127\.0\.0\.1:(\d+)", job.output)[1])
        use_and_stop(port, predictor, job.process.terminate)
        assert job.wait() == 0
    assert "card" not in job.output and "Traceback" not in job.output
