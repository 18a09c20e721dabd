"""gcp-storage-emulator, behind a proxy that fails as a real bucket does.

The emulator has no preconditions, generation headers or folder placeholders, so the proxy adds
them, from the JSON API's reference.
"""

import collections
import contextlib
import http.client
import json
import random
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from gcp_storage_emulator.server import create_server
from real_hosts import free_port

NAME = "bucket"
URL = f"gs://{NAME}"
FAULTS = 503, 429, "cut before", "cut after", "cut in the body"


def client_settings(port):
    """Keeps gcsfs, TensorStore, google-cloud-storage and gcloud on loopback, with no login."""
    address = f"http://127.0.0.1:{port}"
    return {
        "STORAGE_EMULATOR_HOST": address,
        "FSSPEC_GCS_TOKEN": "anon",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # It asks for a bucket's layout by gRPC.
        "TENSORSTORE_GCS_HTTP_URL": address,
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE": f"{address}/storage/v1/",
        "NO_GCE_CHECK": "true",
        **dict.fromkeys(
            ["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], "127.0.0.1:1"
        ),
    }


class Bucket(ThreadingHTTPServer):
    """`fault(method, path)` says how a request fails, if it does."""

    request_queue_size = 256

    def __init__(self, port):
        super().__init__(("127.0.0.1", port), _Proxy)
        self.behind, self.turn = free_port(), threading.Lock()
        self.emulator = create_server("127.0.0.1", self.behind, True, NAME)
        self.emulator.start()
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.emulator.wipe(keep_buckets=True)
        self.fault, self.has_placeholders = lambda *_: None, False
        self.faults, self.sent = collections.Counter(), collections.Counter()
        self.uploaded = {}

    def fail_at_random(self, share):
        rng = random.Random(0)
        self.fault = lambda *_: rng.choice(FAULTS) if rng.random() < share else None

    def close(self):
        self.shutdown()
        self.server_close()
        self.emulator.stop()

    def handle_error(self, *_):
        """A client that is killed leaves its connections broken."""

    def ask(self, method, path, body=None, headers=()):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.behind)) as link:
            link.request(method, path, body, dict(headers))
            reply = link.getresponse()
            return reply.status, dict(reply.getheaders()), reply.read()

    def names(self, prefix):
        """Of the stored objects, with their hashes."""
        with self.turn:
            found = json.loads(self.ask("GET", f"/storage/v1/b/{NAME}/o?prefix={prefix}")[2])
        return {item["name"].removeprefix(prefix): item["md5Hash"] for item in found["items"]}

    def generation(self, name):
        status, _, body = self.ask("GET", f"/storage/v1/b/{NAME}/o/{quote(name, safe='')}")
        return json.loads(body)["generation"] if status == 200 else "0"

    def answer(self, method, path, body, headers):
        url = urlsplit(path)
        query, name = dict(parse_qsl(url.query)), unquote(url.path.partition("/o/")[2])
        if not name and query.get("uploadType") == "multipart":
            name = json.loads(re.search(rb"\{.*\}", body)[0]).get("name")
        name = query.get("name", name)
        # gcloud quotes a boundary with apostrophes, which the emulator takes for a part of it.
        headers = {key: value.replace("'", '"') for key, value in headers.items()}
        now = name and self.generation(name)
        if query.get("ifGenerationMatch", now) != now:
            return _error(412)
        if now and now != "0" and query.get("ifGenerationNotMatch") == now:
            return 304, {}, b""
        # The emulator forgets a finished upload, where Google's repeats its answer for a week.
        status, headers, body = self.uploaded.get(path) or self.ask(method, path, body, headers)
        if "upload_id" in query and status == 200:
            self.uploaded[path] = status, headers, body
        if status >= 400 and not body:
            return _error(status)
        if query.get("alt") == "media":
            headers["x-goog-generation"] = now
            self.sent[name] += len(body)
        elif method == "GET" and status == 200 and not name and url.path.endswith("/o"):
            body = self._listing(json.loads(body), query)
        return 204 if (method, status) == ("DELETE", 200) else status, headers, body

    def _listing(self, found, query):
        first, last = query.get("startOffset", ""), query.get("endOffset", "\uffff")
        found["items"] = [item for item in found["items"] if first <= item["name"] < last]
        prefix = query.get("prefix", "")
        if self.has_placeholders and prefix.endswith("/") and found["items"] + found["prefixes"]:
            when = dict.fromkeys(("timeCreated", "updated"), "2026-01-01T00:00:00.000Z")
            found["items"].insert(0, {"bucket": NAME, "name": prefix, "size": "0", **when})
        return json.dumps({key: value for key, value in found.items() if value}).encode()


def _error(status):
    body = {"error": {"code": status, "message": http.client.responses[status]}}
    return status, {"Content-Type": "application/json"}, json.dumps(body).encode()


class _Proxy(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        bucket, size = self.server, int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(size)) < size:
            return
        with bucket.turn:
            fault = bucket.fault(self.command, unquote(self.path))
            bucket.faults.update([fault] * bool(fault))
            if fault is None or fault in ("cut after", "cut in the body"):
                status, headers, body = bucket.answer(self.command, self.path, body, self.headers)
            elif fault != "cut before":
                status, headers, body = _error(fault)
        if fault not in ("cut before", "cut after"):
            self.send_response_only(status)
            ours, theirs = (f":{port}/" for port in (bucket.server_port, bucket.behind))
            for key, value in (headers | {"Content-Length": str(len(body))}).items():
                self.send_header(key, value.replace(theirs, ours))
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if fault == "cut in the body" else body)
        if isinstance(fault, str):
            self.close_connection = True
            self.connection.shutdown(socket.SHUT_RDWR)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = serve

    def log_message(self, *_):
        pass
