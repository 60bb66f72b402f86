import json
import socket
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest

from eegdrive_bids import convert_study, validate_dataset
from eegdrive_bids.catalog import hosts


class Handler(SimpleHTTPRequestHandler):
    """Serves a directory with byte ranges, and injects one of `server.faults` per request.

    `server.route` may answer a request first, with a status, a body and headers.
    """

    def do_GET(self):
        name = unquote(self.path.rpartition("/")[2])
        self.server.requests.append(name)
        self.server.headers.append(self.headers)
        faults = self.server.faults.get(name)
        fault = faults.pop(0) if faults else None
        if fault == "stall":
            return self.server.released.wait(30)
        if response := fault if isinstance(fault, tuple) else self.server.route(self):
            return self.send_body(*response)
        path = Path(self.translate_path(self.path))
        if fault == "busy" or not path.is_file():
            return self.send_error(503 if fault else 404)
        with path.open("rb") as stream:
            size, start = path.stat().st_size, 0
            if "Range" in self.headers and fault != "ignore-range":
                start = stream.seek(int(self.headers["Range"][6:-1]))
                if start >= size:
                    return self.send_error(416)
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str((size - start) * (2 if fault == "grow" else 1)))
            self.end_headers()
            if fault in (None, "ignore-range"):
                return self.copyfile(stream, self.wfile)
            body = stream.read()
        bodies = {"flip": b"\xff" + body[1:], "grow": body * 2, "cut": body[: len(body) // 2]}
        self.wfile.write(bodies[fault])

    def send_body(self, status, body=b"", headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for header in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, closed_port):
    """An empty cache. Every default URL is replaced, so that no request leaves the machine."""
    monkeypatch.setenv("EEGDRIVE_HOME", str(tmp_path / "cache é"))
    for variable in ("EEGDRIVE_MIRROR", "http_proxy", "https_proxy"):
        monkeypatch.setenv(variable, closed_port)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in dir(hosts):
        if name.endswith("_URL"):
            monkeypatch.setattr(hosts, name, closed_port)
    monkeypatch.setattr(hosts, "RETRY_COUNT", 0)
    monkeypatch.setattr(hosts, "RETRY_DELAY_SECONDS", 0)
    return tmp_path / "cache é"


@pytest.fixture
def serve_directory():
    """Start a real HTTP server for a directory, on loopback."""
    servers = []

    def start_server(directory):
        server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=directory))
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.requests, server.headers, server.faults = [], [], {}
        server.route = lambda handler: None
        server.released = threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        return server

    yield start_server
    for server in servers:
        server.released.set()
        server.shutdown()
        server.server_close()


@pytest.fixture
def closed_port():
    """The URL of a reserved loopback port on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture
def bids_root(tmp_path):
    """A directory with BIDS file names and placeholder content."""
    files = ["dataset_description.json", "README", "stimuli/é 1.txt"]
    files += [
        f"sub-{n}/eeg/sub-{n}_task-a_eeg.{e}" for n in ("01", "02", "03") for e in ("edf", "json")
    ]
    for name in files:
        (tmp_path / "bids-root" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "bids-root" / name).write_text(f"content of {name}" * 20, "utf-8")
    (tmp_path / "bids-root" / "task-a_events.tsv").write_text(
        "onset\tstim_file\n0\té 1.txt\n", "utf-8"
    )
    return tmp_path / "bids-root"


@pytest.fixture(scope="session")
def read_files():
    """Read every file under a directory, except the commands' hidden records."""
    return lambda directory: {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and not path.name.startswith(".eegdrive-")
    }


@pytest.fixture
def convert_with_recipe(tmp_path):
    """Convert a directory by a recipe, and check that the output is valid BIDS."""

    def convert(source, recipe):
        convert_study(source, tmp_path / "bids", recipe=recipe)
        assert validate_dataset(tmp_path / "bids").errors == []
        return tmp_path / "bids"

    return convert
