"""Measure `openjev serve` under load, beside the in-process call and `laya-serve`; or soak it with mixed requests.

python scripts/benchmark_server.py load --model FOLDER --laya FOLDER
python scripts/benchmark_server.py soak --model FOLDER
"""

from __future__ import annotations

import argparse
import asyncio
import gzip
import json
import os
import random
import re
import socket
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple
from urllib.request import urlopen

import aiohttp
from benchmarks.timing import seconds

from openjev.cli.options import add_model_options, load_model

SENTENCES = [
    "My card was charged twice for one order.",
    "Nobody has answered my mail since Monday.",
    "The parcel arrived open, and the charger is missing.",
    "The app closes whenever I open the settings page.",
    "I would like to move to the yearly plan.",
    "Please send my money back today.",
    "Thank you for the quick help last time.",
    "The tracking page has shown the same depot for a week.",
]
QUESTIONS = {
    "team": {
        "type": "choice",
        "instructions": "Which team should handle this?",
        "criteria": {"billing": "Charges and refunds", "shipping": "Parcels", "technical": "Faults", "sales": "Plans"},
    },
    "anger": {
        "type": "score",
        "instructions": "How angry is the customer?",
        "criteria": ["calm", "annoyed", "furious"],
    },
    "refund": {"type": "noul", "instructions": "The customer wants money back."},
    "urgent": {"type": "noul", "instructions": "It needs an answer today."},
}
GZIP = {"content-encoding": "gzip"}
WARM_UP = 8
SOAK_ROUNDS = 10
TOLERANCES = {"torch.float32": 1e-4}
HALF_TOLERANCE = 0.03
MEMORY_GROWTH = 0.05  # allowed from the end of the second round to the end of the last


class Post(NamedTuple):
    body: bytes
    headers: dict[str, str] | None = None

    @classmethod
    def of(cls, request: Any) -> Post:
        return cls(json.dumps(request).encode())


class Reply(NamedTuple):
    status: int
    body: bytes
    seconds: float


def ticket(rng: random.Random, questions: dict[str, Any] = QUESTIONS) -> dict[str, Any]:
    state = f"Ticket {rng.randrange(10**6)}. " + " ".join(rng.sample(SENTENCES, rng.randint(3, 8)))
    return {"model": "jev-latest", "state": state, "questions": questions}


def send(url: str, posts: Sequence[Post], clients: int) -> list[Reply]:
    """Each client keeps one connection, and sends its next request once it has a reply."""
    replies: dict[int, Reply] = {}
    pending = enumerate(posts)

    async def client() -> None:
        timeout, headers = aiohttp.ClientTimeout(total=None), {"content-type": "application/json"}
        async with aiohttp.ClientSession(url, timeout=timeout, headers=headers) as session:
            for index, post in pending:
                start = time.perf_counter()
                async with session.post("/v1/systemone", data=post.body, headers=post.headers) as response:
                    replies[index] = Reply(response.status, await response.read(), time.perf_counter() - start)

    async def everyone() -> None:
        await asyncio.gather(*(client() for _ in range(clients)))

    asyncio.run(everyone())
    return [replies[index] for index in range(len(posts))]


@contextmanager
def started(command: list[str], variables: dict[str, str], port: int) -> Iterator[str]:
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")} | variables
    with subprocess.Popen(command, env=environment, stdout=sys.stderr) as process:
        try:
            while not listening(port):
                if process.poll() is not None:
                    raise SystemExit(f"{' '.join(command)} ended before it listened")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def openjev_server(arguments: argparse.Namespace) -> Any:
    port = free_port()
    names = ("model", "subfolder", "revision", "device", "dtype")
    options = [f"--{name}={value}" for name in names if (value := getattr(arguments, name))]
    return started([sys.executable, "-m", "openjev", "serve", f"--port={port}", *options], {}, port)


def laya_server(arguments: argparse.Namespace) -> Any:
    port = free_port()
    variables = {
        "LAYA_HOST": "127.0.0.1",
        "LAYA_PORT": str(port),
        "LAYA_EXTRA_MODELS": json.dumps({"local": os.path.abspath(arguments.laya)}),
        "LAYA_MODELS": "local",
        "LAYA_DEFAULT_MODEL": "local",
        "LAYA_MAX_CONCURRENT": str(2 * arguments.clients),  # Its default would turn half of the clients away.
        "LAYA_LOG_LEVEL": "warning",
        "LAYA_DEVICE": arguments.device or "",
    }
    return started([sys.executable, "-c", "from laya.serve import main; main()"], variables, port)


def answered(url: str, requests: Sequence[Any], clients: int) -> list[Reply]:
    replies = send(url, [Post.of(request) for request in requests], clients)
    if failed := [reply for reply in replies if reply.status != 200]:
        raise SystemExit(f"{len(failed)} requests failed, the first with {failed[0].status}: {failed[0].body!r}")
    return replies


def load(arguments: argparse.Namespace) -> dict[str, Any]:
    rng, model = random.Random(0), load_model(arguments)
    requests = [ticket(rng) for _ in range(arguments.requests or 128)]
    alone, clients = requests[: arguments.single], arguments.clients
    direct, served, inside, outside = [], [], [], []
    with openjev_server(arguments) as url:
        model.decide_batch(requests[:WARM_UP], progress=False)
        answered(url, requests[:WARM_UP], clients)
        for _ in range(arguments.rounds):  # The two sides alternate, so that drift in the machine's speed hits both.
            direct.append(seconds(lambda: model.decide_batch(requests, progress=False)))
            served.append(seconds(answered, url, requests, clients))
            inside.append([seconds(model.systemone, request) for request in alone])
            outside.append([reply.seconds for reply in answered(url, alone, 1)])
    pairs = zip(zip(*inside, strict=True), zip(*outside, strict=True), strict=True)
    result = {
        "model": f"{model.config.family} on {model.config.text_config.model_type}",
        "device": f"{model.device}, {model.backbone.dtype}",
        "clients": clients,
        "decide_batch_per_second": len(requests) / statistics.median(direct),
        "server_per_second": len(requests) / statistics.median(served),
        "share_of_decide_batch": statistics.median(direct) / statistics.median(served),
        "in_process_ms": 1000 * statistics.median(chain(*inside)),
        "one_client_ms": 1000 * statistics.median(chain(*outside)),
        "overhead_ms": 1000 * statistics.median(statistics.median(b) - statistics.median(a) for a, b in pairs),
    }
    if arguments.laya:
        pinned = [request | {"model": "local"} for request in requests]
        with laya_server(arguments) as url:
            answered(url, pinned[:WARM_UP], clients)
            theirs = statistics.median(seconds(answered, url, pinned, clients) for _ in range(arguments.rounds))
        result |= {
            "laya_serve_per_second": len(pinned) / theirs,
            "times_laya_serve": theirs / statistics.median(served),
        }
    return result


def bad_post(rng: random.Random) -> Post:
    good = ticket(rng)
    makers = [
        lambda: Post(Post.of(good).body[: rng.randrange(100)]),
        lambda: Post(rng.randbytes(200)),
        lambda: Post(b"[" * 50_000),
        lambda: Post(Post.of(good).body, GZIP),
        lambda: Post(gzip.compress(b" " * 40_000_000, 1), GZIP),
        lambda: Post.of(good | {"state": None}),
        lambda: Post.of(good | {"state": [float("nan")]}),
        lambda: Post.of(good | {"state": "\ud800"}),
        lambda: Post.of(good | {"state": "far too long " * 100_000}),
        lambda: Post.of(good | {"model": "another"}),
        lambda: Post.of(good | {"questions": {}}),
        lambda: Post.of(good | {"questions": {"where": {"type": "box", "instructions": "The logo"}}}),
        lambda: Post.of(good | {"questions": {"q": {"type": "choice", "criteria": dict.fromkeys(range(256))}}}),
    ]
    return rng.choice(makers)()


def numbers(answers: dict[str, Any]) -> dict[tuple[str, str], float]:
    shares = {name: answer.get("probabilities") or {"yes": answer["noul"]} for name, answer in answers.items()}
    return {(name, option): p for name, row in shares.items() for option, p in row.items()}


def distance(reply: Reply, expected: dict[str, Any]) -> float:
    got, wanted = numbers(json.loads(reply.body)["answers"]) if reply.status == 200 else {}, numbers(expected)
    return max(abs(got[key] - wanted[key]) for key in wanted) if got.keys() == wanted.keys() else 1.0


def resident_mib(url: str) -> float:
    with urlopen(f"{url}/metrics") as response:
        (value,) = re.findall(r"^process_resident_memory_bytes (\S+)", response.read().decode(), re.MULTILINE)
    return round(float(value) / 2**20, 1)


def soak(arguments: argparse.Namespace) -> dict[str, Any]:
    """Every good request is distinct, and its answer is compared with the library's. It reads memory on Linux only."""
    rng, model = random.Random(0), load_model(arguments)
    size = (arguments.requests or 10_000) // SOAK_ROUNDS
    statuses: Counter[int] = Counter()
    distances, memory, bad_not_refused = [], [], 0
    with openjev_server(arguments) as url:
        for _ in range(SOAK_ROUNDS):
            asked = [dict(rng.sample(list(QUESTIONS.items()), rng.randint(1, 4))) for _ in range(size - size // 10)]
            good = [ticket(rng, questions) for questions in asked]
            posts = [Post.of(request) for request in good]
            posts[::3] = [Post(gzip.compress(post.body), GZIP) for post in posts[::3]]
            cases = list(zip(posts, model.decide_batch(good, progress=False), strict=True))
            cases += [(bad_post(rng), None) for _ in range(size // 10)]
            rng.shuffle(cases)
            replies = send(url, [post for post, _ in cases], arguments.clients)
            for (_, expected), reply in zip(cases, replies, strict=True):
                statuses[reply.status] += 1
                if expected is None:
                    bad_not_refused += not 400 <= reply.status < 500
                else:
                    distances.append(distance(reply, expected))
            memory.append(resident_mib(url))
    wrong = sum(value > TOLERANCES.get(str(model.backbone.dtype), HALF_TOLERANCE) for value in distances)
    return {
        "statuses": dict(sorted(statuses.items())),
        "wrong_answers": wrong,
        "largest_difference": max(distances),
        "bad_not_refused": bad_not_refused,
        "resident_mib_by_round": memory,
        "passed": not wrong and not bad_not_refused and memory[-1] <= memory[1] * (1 + MEMORY_GROWTH),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=("load", "soak"), nargs="?", default="load")
    parser.add_argument("--laya", metavar="FOLDER", help="a Laya checkpoint, to measure laya-serve too")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--requests", type=int, help="default: 128 in each round of load, 10000 in a soak")
    parser.add_argument("--single", type=int, default=20, help="requests that one client sends in each round")
    parser.add_argument("--rounds", type=int, default=3)
    add_model_options(parser)
    arguments = parser.parse_args()
    result = {"load": load, "soak": soak}[arguments.task](arguments)
    print(json.dumps(result, indent=2))
    return 0 if result.get("passed", True) else 1


if __name__ == "__main__":
    sys.exit(main())
