"""`gen-plugins bench`: its figures and its clients. tests/vllm runs it on a real server."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from gen_plugins.entrypoints.cli import app
from gen_plugins.entrypoints.cli.bench import Outcome, summary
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
        def do_GET(self):
            self.send_response(200)
            self.end_headers()

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            all_three.wait()
            if body["prompt"] == "answer":
                self.do_GET()

    lines = "\n".join(json.dumps({"prompt": each}) for each in ["drop"] * 3 + ["answer"] * 3)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as peer:
        threading.Thread(target=peer.serve_forever).start()
        command = f"bench http://127.0.0.1:{peer.server_port} --input - --concurrency 3 --json"
        figures = json.loads(CliRunner().invoke(app, command, input=lines).stdout)
        peer.shutdown()
    assert (figures["requests"], figures["errors"]["RemoteProtocolError"]["count"]) == (6, 3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("http://{}", "ConnectError"),
        ("{}", "must start with http://"),
        ("http://{}x", "InvalidURL"),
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
