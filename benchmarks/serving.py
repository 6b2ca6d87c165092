"""The server under load, and a run's round trip through a local stand-in for the hub."""

import asyncio
import json
import multiprocessing
import random
import runpy
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import permutations
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import psutil
import uvicorn
from fastapi import FastAPI

from benchmarks import ROOT
from benchmarks.context import ROBERTA, Context
from benchmarks.measuring import command, seconds, silence_logs
from flagprompt import PVP, PromptOptions, ScoringOptions, Task, fit, load_run, push_to_hub, read_labelled, zero_shot
from flagprompt.predictors.sharing.download import locate_run

CLIENTS, ROUNDS = 16, 4
# Each with the status that it should get.
BAD_BODIES = {b'{"inputs": [': 400, b'{"inputs": "a"}': 422, b'{"inputs": [{"a": "b"}]}': 422, b" " * 5000: 413}


def run(context: Context) -> None:
    context.run_parts({"auto-fast": _auto_fast, "roberta": _roberta, "endurance": _endurance, "pushed": _pushed})


def _auto_fast(context: Context) -> None:
    _speed(context, "auto --fast", _auto_run(context), _texts(context, 496))


def _roberta(context: Context) -> None:
    zero_shot("sst2", context.model(ROBERTA), PromptOptions(pattern=0)).save(folder := context.scratch / "roberta")
    _speed(context, "roberta-base", folder, _texts(context, 256))


def _auto_run(context: Context) -> Path:
    if not (folder := context.scratch / "auto").exists():
        fit(*read_labelled(context.data / "fewshot/cr/train-0.csv"), **context.auto_options(fast=True)).save(folder)
    return folder


def _texts(context: Context, count: int) -> list[str]:
    _, rows = read_labelled(context.data / "fewshot/cr/test.csv")
    return [row.fields["text"] for row in rows[: context.size(count, CLIENTS)]]


class Server(NamedTuple):
    port: int
    process: psutil.Process


def _speed(context: Context, name: str, folder: Path, texts: list[str]) -> None:
    """The ways take turns, so that they meet the same load from other programs. The first round only warms them up."""
    predictor, few, own = load_run(folder), texts[:: context.size(4, 1)], psutil.Process()

    def in_calls_of(size: int, rows: list[str]) -> None:
        for start in range(0, len(rows), size):
            predictor.predict(rows[start : start + size])

    with _serving(_flagprompt, folder) as server, _serving(_plain_handler, folder) as plain:
        ways: dict[str, tuple[psutil.Process, list[str], Callable[[list[str]], object]]] = {
            "predict": (own, texts, predictor.predict),
            f"predict, {CLIENTS} rows a call": (own, texts, lambda rows: in_calls_of(CLIENTS, rows)),
            "serve": (server.process, texts, lambda rows: _send_each(server, rows)),
            "the plain handler": (plain.process, few, lambda rows: _send_each(plain, rows)),
        }
        rounds = [{way: _cost_a_row(*how) for way, how in ways.items()} for _ in range(context.size(ROUNDS, 2))][1:]
        extra, extra_cpu = asyncio.run(_extra_waits(server, predictor.predict, few))

    def speed(way: str, against: str, clock: int = 0) -> float:
        return median(each[against][clock] / max(each[way][clock], 1e-9) for each in rounds)

    for way in ways:
        wall, cpu = np.median([each[way] for each in rounds], axis=0)
        context.report(f"{name}: {way}", f"{1 / wall:.0f} rows a second, {1000 * cpu:.1f} CPU ms a row")
    for clock, unit in enumerate(("second", "CPU second")):
        title = f"{name}, rows a {unit}"
        context.compare(f"{title}: serve's share of predict's", speed("serve", "predict", clock), "{:.0%}", least=0.7)
        possible = speed(f"predict, {CLIENTS} rows a call", "the plain handler", clock)
        context.compare(f"{title}: calls of {CLIENTS} rows against the plain handler", possible)
        gain = speed("serve", "the plain handler", clock)
        context.compare(f"{title}: serve against the plain handler", gain, least=2 if possible >= 2 else None)
    context.compare(f"{name}: one client's median wait beyond a call's", 1000 * extra, "{:.1f} ms", most=5)
    context.compare(f"{name}: one client's mean CPU time beyond a call's", 1000 * extra_cpu, "{:.1f} ms", most=5)


def _cost_a_row(process: psutil.Process, rows: list[str], work: Callable[[list[str]], object]) -> tuple[float, float]:
    """Seconds, and the CPU seconds of the process that scores."""
    before = _cpu_seconds(process)
    return seconds(work, rows) / len(rows), (_cpu_seconds(process) - before) / len(rows)


async def _extra_waits(server: Server, predict: Callable[[list[str]], object], texts: list[str]) -> tuple[float, float]:
    """By how many seconds a lone request outlasts a call, and how many more CPU seconds the server spends on it."""
    client, waits, cpu = await Client.to(server), [], -_cpu_seconds(server.process)
    for text in texts:
        cpu += time.process_time()
        in_process = seconds(predict, [text])
        cpu -= time.process_time()
        start = time.perf_counter()
        await client.predict([text])
        waits.append(time.perf_counter() - start - in_process)
    return median(waits), (cpu + _cpu_seconds(server.process)) / len(texts)


def _cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def _endurance(context: Context) -> None:
    """A tenth of the requests are bad. No two texts have like answers, so one that went astray can't pass."""
    (model := context.scratch / "tiny").mkdir()
    tiny = runpy.run_path(str(ROOT / "tests/tiny.py"))
    tiny["build"]("bert", model)
    words = {word: word for word in ("good", "bad", "okay", "great")}
    task = Task(name="words", fields=("text",), labels=tuple(words), pvps=(PVP("{text} {mask}", words),))
    predictor = zero_shot(task, model, options=ScoringOptions(precision="fp32"))
    predictor.save(folder := context.scratch / "tiny-run")
    texts = [" ".join(pair) for pair in permutations(tiny["WORDS"], 2)]
    shares = np.array([list(each.probabilities.values()) for each in predictor.predict(texts)])
    is_distinct = (np.abs(shares[:, None] - shares).max(axis=2) < 1e-3).sum(axis=1) == 1
    expected = {text: row.tolist() for text, row, is_kept in zip(texts, shares, is_distinct, strict=True) if is_kept}
    texts, generator, outcomes, megabytes = list(expected), random.Random(0), Counter[str](), []

    async def ask(client: Client, _: object) -> None:
        if generator.random() < 0.1:
            body, status = generator.choice(list(BAD_BODIES.items()))
            outcomes["refused" if (await client.post(body))[0] == status else "wrong"] += 1
            return
        asked = generator.choices(texts, k=generator.choice((1, 1, 1, 2)))
        found = [share for answer in await client.predict(asked) for share in answer["probabilities"].values()]
        pairs = zip(found, (share for text in asked for share in expected[text]), strict=True)
        outcomes["right" if all(abs(one - other) < 1e-4 for one, other in pairs) else "wrong"] += 1

    with _serving(_flagprompt, folder, "--precision", "fp32", "--max-body", 4096) as server:
        for _ in range(10):
            asyncio.run(_shared_out(server, ask, range(context.size(10_000, 40))))
            megabytes.append(server.process.memory_info().rss / 2**20)
            context.report(f"after {outcomes.total():,} requests", f"{megabytes[-1]:.1f} MB, {outcomes['wrong']} wrong")
        cpu = _cpu_seconds(server.process)
    title = f"{outcomes.total():,} requests, {outcomes['refused']:,} of them bad"
    context.compare(f"{title}: wrong answers, over {len(texts)} texts", outcomes["wrong"], "{}", most=0)
    context.compare("growth of memory after a fifth of them", max(megabytes[1:]) - megabytes[1], "{:.1f} MB", most=10)
    context.report("the server's CPU time a request", f"{1000 * cpu / outcomes.total():.2f} ms")


def _pushed(context: Context) -> None:
    folder, texts = _auto_run(context), _texts(context, 100)
    with runpy.run_path(str(ROOT / "tests/local_hub.py"))["local_hub"](context.scratch / "home"):
        push_to_hub(folder, "acme/reviews")
        fetched = locate_run("acme/reviews")  # its frozen models are not on the stand-in, so it is opened outside
    pairs = zip(load_run(folder).predict(texts), load_run(fetched).predict(texts), strict=True)
    changed = sum(one != other for one, other in pairs)
    context.compare(f"pushed and loaded again: predictions that differ at all, of {len(texts)}", changed, "{}", most=0)


class Client(NamedTuple):
    """A keep-alive HTTP client. A library's would cost more than the server does, on the same cores."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    @classmethod
    async def to(cls, server: Server) -> Client:
        return cls(*await asyncio.open_connection("127.0.0.1", server.port))

    async def post(self, body: bytes) -> tuple[int, bytes]:
        head = (
            b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
        )
        self.writer.write(head % len(body) + body)
        head = await self.reader.readuntil(b"\r\n\r\n")
        length = head.partition(b"content-length: ")[2].partition(b"\r")[0]
        return int(head.split()[1]), await self.reader.readexactly(int(length))

    async def predict(self, texts: list[str]) -> Any:
        status, content = await self.post(json.dumps({"inputs": texts}).encode())
        if status != 200:
            raise RuntimeError(f"the server answered {status}: {content!r}")
        return json.loads(content)


def _send_each(server: Server, texts: list[str]) -> None:
    asyncio.run(_shared_out(server, lambda client, text: client.predict([text]), texts))


async def _shared_out(server: Server, ask: Callable[[Client, Any], Any], items: Sequence[Any]) -> None:
    """Each client takes the next item as soon as it has its answer."""
    remaining = iter(items)

    async def work() -> None:
        client = await Client.to(server)
        for item in remaining:
            await ask(client, item)
        client.writer.close()

    await asyncio.gather(*(work() for _ in range(CLIENTS)))


@contextmanager
def _serving(function: Callable[..., None], *arguments: object) -> Iterator[Server]:
    """A server in its own process, on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([__name__, "flagprompt.predictors.single"])
    process = processes.Process(target=function, args=(port, *arguments))
    process.start()
    try:
        while not _is_open(port):
            if not process.is_alive():
                raise RuntimeError("the server didn't start")
            time.sleep(0.1)
        yield Server(port, psutil.Process(process.pid))
    finally:
        process.terminate()
        process.join()


def _is_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _flagprompt(port: int, folder: Path, *flags: object) -> None:
    silence_logs()
    command("serve", "--run", folder, "--port", port, *flags)


def _plain_handler(port: int, folder: Path) -> None:
    """What a user would write: it scores each request alone, one at a time."""
    silence_logs()
    app, predictor = FastAPI(), load_run(folder)

    @app.post("/predict")
    async def predict(body: dict[str, list[str]]) -> list[dict[str, Any]]:
        return [
            {"label": each.label, "probabilities": each.probabilities} for each in predictor.predict(body["inputs"])
        ]

    uvicorn.run(app, host="127.0.0.1", port=port, http="h11", log_level="error")
