"""`gen-plugins bench`: its figures and its clients. tests/vllm runs it on a real server."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from gen_plugins.entrypoints.cli import app
from gen_plugins.entrypoints.cli.bench import summary
from gen_plugins.entrypoints.cli.load import Outcome, Server
from typer.testing import CliRunner


def test_errors_count_in_neither_the_rate_nor_the_latency():
    refusals = [Outcome(0, "HTTP 503", "full"), Outcome(0, "HTTP 503", "still full")]
    figures = summary([*map(Outcome, range(101)), *refusals], 10)
    assert figures.pop("latency_seconds") == pytest.approx(
        {"mean": 50, "p50": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100}
    )
    assert figures == {
        "requests": 103,
        "failed": 2,
        "seconds": 10,
        "requests_per_second": 10.1,
        "errors": {"HTTP 503": {"count": 2, "first": "full"}},
    }
    assert summary(refusals, 1)["latency_seconds"] == {}


def test_the_clients_send_at_once_and_go_on_after_a_dropped_connection():
    all_three = threading.Barrier(3, timeout=30)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            all_three.wait()
            if body == b"answer":
                self.send_response(200)
                self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as peer:
        threading.Thread(target=peer.serve_forever).start()
        server = Server(f"http://127.0.0.1:{peer.server_port}", None, 60)
        outcomes = list(server.load(iter([b"drop"] * 3 + [b"answer"] * 3), 3))
        peer.shutdown()
    assert sorted(each.error or "" for each in outcomes) == [""] * 3 + ["RemoteDisconnected"] * 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("http://{}", "ConnectionRefusedError"),
        ("{}", "must start with http://"),
        ("http://{}x", "the URL is wrong"),
        ("http://{} --concurrency 0", "--concurrency must be"),
        ("http://{} --timeout nan", "--timeout must be"),
        ("http://{} --body 7", "must be a JSON object"),
        ("http://{} --api-key é", "printable ASCII"),
    ],
)
def test_bad_input_is_named(arguments, cause):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        arguments = arguments.format(f"127.0.0.1:{unused.getsockname()[1]}")
        line = json.dumps({"prompt": "Next:"})
        result = CliRunner().invoke(app, f"bench {arguments} --input -", input=line)
    assert cause in str(result.exception)
