"""Puts load on a server's search route: each client sends a request as soon as its last returns."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from queue import SimpleQueue
from typing import NamedTuple
from urllib.parse import urlsplit

from gen_plugins.errors import InputError

SEARCH, TRIES = "/v1/trie/search", "/v1/tries"


class Outcome(NamedTuple):
    """How one request went."""

    seconds: float
    error: str | None = None  # Its kind, such as "HTTP 400".
    message: str = ""


class Server:
    """Where the requests go. They go straight there, through no proxy, and are never retried."""

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        try:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("it must start with http:// or https://, and a host")
            if parts.username or parts.query:
                raise ValueError("it cannot have a user or a query. A key goes in --api-key")
            self._kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
            self._address = parts.hostname, parts.port or self._kind.default_port
        except ValueError as error:
            raise InputError(f"the URL is wrong: {error}") from None
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise InputError("the API key must be printable ASCII")
        self._url, self._timeout = url, timeout
        self._prefix = parts.path.rstrip("/").removesuffix(SEARCH).removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}

    def check(self) -> None:
        """Raise an `InputError` unless the server answers, takes the key, and has our routes."""
        try:
            with closing(self._connection()) as connection:
                _, error, message = self._send(connection, TRIES, None)
        except HTTPException as cause:
            raise InputError(f"the URL is wrong: {cause}") from None
        if error:
            hints = {
                "HTTP 401": ". Give its key with --api-key",
                "HTTP 404": ". Start it with --guided-decoding-trie-routes",
            }
            raise InputError(f"cannot use {self._url}: {error}, {message}{hints.get(error, '')}")

    def load(self, bodies: Iterator[bytes], clients: int) -> Iterator[Outcome]:
        """Send the bodies from this many clients, and yield each outcome as it comes."""
        outcomes: SimpleQueue[Outcome | None] = SimpleQueue()
        lock = threading.Lock()

        def next_body() -> bytes | None:
            with lock:
                return next(bodies, None)

        def client() -> None:
            try:
                with closing(self._connection()) as connection:
                    for body in iter(next_body, None):
                        outcomes.put(self._send(connection, SEARCH, body))
            finally:
                outcomes.put(None)

        for _ in range(clients):  # Daemons, so that Ctrl-C does not wait for the server.
            threading.Thread(target=client, daemon=True).start()
        for _ in range(clients):
            yield from iter(outcomes.get, None)

    def _connection(self) -> HTTPConnection:
        return self._kind(*self._address, timeout=self._timeout)

    def _send(self, connection: HTTPConnection, path: str, body: bytes | None) -> Outcome:
        start = time.perf_counter()
        try:
            connection.request("POST" if body else "GET", self._prefix + path, body, self._headers)
            reply = (response := connection.getresponse()).read()
        except (HTTPException, OSError, UnicodeError) as error:
            connection.close()  # The next request opens it again.
            return Outcome(time.perf_counter() - start, type(error).__name__, str(error)[:300])
        seconds = time.perf_counter() - start
        if response.status == 200:
            return Outcome(seconds)
        message = reply.decode(errors="replace")
        with suppress(KeyError, RecursionError, TypeError, ValueError):
            message = str(json.loads(message)["error"]["message"])
        return Outcome(seconds, f"HTTP {response.status}", message[:300])
