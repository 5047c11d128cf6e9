"""A loopback stand-in for Cloud Storage: as much of its JSON API as gcsfs and TensorStore use."""

import contextlib
import http.server
import itertools
import json
import re
import threading
import urllib.parse

NAME = "stand-in"
URL = f"gs://{NAME}"
_TIME = "2026-01-01T00:00:00.000Z"


class Bucket(http.server.ThreadingHTTPServer):
    request_queue_size = 256
    is_private = False

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.generations, self.uploads = {}, {}, {}
        self.counter, self.lock = itertools.count(1), threading.Lock()

    @property
    def env(self):
        """Sends every client here, and keeps each from looking for credentials or for Google."""
        return {
            "STORAGE_EMULATOR_HOST": self.address,
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "GCSFS_NO_TELEMETRY": "1",
            "NO_GCE_CHECK": "true",
            "TENSORSTORE_GCS_HTTP_URL": self.address,
            "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            # Orbax's own client stops at this, before it asks what kind of bucket it is.
            "GOOGLE_APPLICATION_CREDENTIALS": "/nonexistent/credentials.json",
            "no_proxy": "127.0.0.1",
        }

    def put(self, key, data):
        self.objects[key], self.generations[key] = data, next(self.counter)
        return self.describe(key)

    def describe(self, key):
        sizes = {"size": str(len(self.objects[key])), "generation": str(self.generations[key])}
        return {"bucket": NAME, "name": key, "timeCreated": _TIME, "updated": _TIME, **sizes}

    def listing(self, query):
        prefix, items, folders = query.get("prefix", ""), [], set()
        for key in sorted(key for key in self.objects if key.startswith(prefix)):
            if query.get("startOffset", "") <= key < query.get("endOffset", "\U0010ffff"):
                head, slash, _ = key.removeprefix(prefix).partition("/")
                if slash and query.get("delimiter"):
                    folders.add(f"{prefix}{head}/")
                else:
                    items.append(self.describe(key))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}

    def handle_error(self, request, client_address):
        """Clients are killed in mid-request."""


@contextlib.contextmanager
def serve():
    with Bucket() as bucket:
        threading.Thread(target=bucket.serve_forever, args=(0.05,), daemon=True).start()
        yield bucket
        bucket.shutdown()


def sign_in_anonymously():
    """Call it in a process that has `Bucket.env`, before it touches a gs:// path."""
    import fsspec.config

    fsspec.config.conf["gcs"] = {"token": "anon"}


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def respond(self):
        length = int(self.headers.get("Content-Length", 0))
        body, url = self.rfile.read(length), urllib.parse.urlsplit(self.path)
        if len(body) < length:
            raise ConnectionError
        with self.server.lock:
            status, content, *headers = self.route(
                url.path, dict(urllib.parse.parse_qsl(url.query)), body
            )
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in [("Content-Length", len(data)), *headers]:
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_DELETE = respond

    def route(self, path, query, body):
        bucket = self.server
        if bucket.is_private:
            return 401, {"error": {"code": 401, "message": "Anonymous caller has no access."}}
        match = re.fullmatch(rf"(/\w+)?/storage/v1/b/{NAME}(/o)?(?:/([^/]+))?(.*)", path)
        if not match:
            return 404, {}
        key, action = urllib.parse.unquote(match[3] or query.get("name", "")), match[4]
        generation = str(bucket.generations[key] if key in bucket.objects else 0)
        if query.get("ifGenerationMatch", generation) != generation:
            return 412, {}
        if match[1] == "/upload":
            return self.upload(key, query, body)
        if not key:
            return 200, bucket.listing(query) if match[2] else {"name": NAME}
        if key not in bucket.objects or query.get("generation", generation) != generation:
            return 404, {}
        if query.get("ifGenerationNotMatch") == generation:
            return 304, b""
        if self.command == "DELETE":
            del bucket.objects[key]
            return 204, b""
        if action:
            target = urllib.parse.unquote(action.rpartition("/")[2])
            if action.startswith("/moveTo"):
                return 200, bucket.put(target, bucket.objects.pop(key))
            return 200, {"done": True, "resource": bucket.put(target, bucket.objects[key])}
        if query.get("alt") == "media":
            return *self.download(bucket.objects[key]), ("x-goog-generation", generation)
        return 200, bucket.describe(key)

    def download(self, data):
        if "Range" not in self.headers:
            return 200, data
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        start = int(first) if first else max(0, len(data) - int(last))
        part = data[start : int(last) + 1 if first and last else None]
        if not part:
            return 416, {}
        return 206, part, ("Content-Range", f"bytes {start}-{start + len(part) - 1}/{len(data)}")

    def upload(self, key, query, body):
        bucket, kind = self.server, query.get("uploadType")
        if kind == "media":
            return 200, bucket.put(key, body)
        if kind == "resumable":
            session = str(next(bucket.counter))
            bucket.uploads[session] = key or json.loads(body)["name"], bytearray()
            location = f"{bucket.address}/upload/storage/v1/b/{NAME}/o?upload_id={session}"
            return 200, {}, ("Location", location)
        key, data = bucket.uploads[query["upload_id"]]
        data += body
        if self.headers["Content-Range"].endswith("/*"):
            return 308, b"", ("Range", f"bytes=0-{len(data) - 1}")
        return 200, bucket.put(key, bytes(data))

    def log_message(self, *_):
        pass
