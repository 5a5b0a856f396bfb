"""Starts and stops a real `vllm serve`."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from tests.rig.settings import environment, llm_options

HOST = "127.0.0.1"


class ServerExited(RuntimeError):
    """The server ended before it was ready."""

    def __init__(self, returncode, log):
        super().__init__(f"vllm serve exited with {returncode}:\n{log[-8000:]}")
        self.returncode = returncode
        self.log = log


@dataclass
class Server:
    model: str
    url: str
    pid: int
    log_file: Path

    @property
    def log(self):
        """All that the server's processes have printed so far."""
        return self.log_file.read_text(errors="replace")

    @property
    def client(self):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=300)

    def get(self, path, timeout=10):
        """The body of a page such as /metrics."""
        with build_opener(ProxyHandler({})).open(self.url + path, timeout=timeout) as response:
            return response.read().decode()


@contextmanager
def serve(model, *flags, env=None, timeout=400, **options):
    """Yield a ready `Server`, or raise `ServerExited` as soon as it fails to start.

    `flags` go to the command as they are. `options` change `llm_options`, and None drops one.
    A `VLLM_PLUGINS` in `env` must name `cpu_shim` too.
    """
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", model]
    command += [*as_flags(llm_options(**options, host=HOST, port=port)), *flags]
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(
            list(map(str, command)),
            env={**environment(), "PYTHONUNBUFFERED": "1", **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,
        )
        try:
            server = Server(str(model), f"http://{HOST}:{port}", process.pid, Path(log.name))
            wait_until_ready(server, process, timeout)
            yield server
        finally:
            stop(process)


def as_flags(options):
    for name, value in options.items():
        if value is not None:
            yield ("--no-" if value is False else "--") + name.replace("_", "-")
            if not isinstance(value, bool):
                yield json.dumps(value) if isinstance(value, dict) else value


def wait_until_ready(server, process, timeout):
    deadline = time.monotonic() + timeout
    while process.poll() is None:
        with suppress(OSError):
            server.get("/health")
            return
        if time.monotonic() > deadline:
            raise TimeoutError(f"vllm serve was not ready in {timeout} s:\n{server.log[-8000:]}")
        time.sleep(0.25)
    raise ServerExited(process.returncode, server.log)


def stop(process):
    """End the server, then whatever is left of the process group that it leads."""
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(20)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
