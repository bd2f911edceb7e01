"""A loopback proxy that gives MinIO the habits that Cloudflare documents for R2."""

import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.servers import HOST


class _Handler(BaseHTTPRequestHandler):
    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if refusal := self.server.refusal(self.command, self.path):
            status, headers, content = refusal[0], [], f"<Error><Code>{refusal[1]}</Code></Error>".encode()
        else:
            with closing(HTTPConnection(HOST, self.server.minio_port)) as minio:
                minio.request(self.command, self.path, body, dict(self.headers))
                answer = minio.getresponse()
                status, headers, content = answer.status, answer.getheaders(), answer.read()
        self.send_response_only(status)
        for name, value in headers:
            if name != "Transfer-Encoding":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = do_HEAD = do_POST = forward


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, minio):
        super().__init__((HOST, 0), _Handler)
        self.minio_port, self.endpoint = minio.port, f"http://{HOST}:{self.server_port}"
        self.failures = []
        """The status and code with which to answer the next requests."""
        self.throttled = 0
        self._written, self._lock = {}, threading.Lock()

    def refusal(self, method, path):
        with self._lock:
            if self.failures:
                return self.failures.pop(0)
            if method == "PUT":
                if time.monotonic() - self._written.get(path, -1) < 1:
                    self.throttled += 1
                    return 429, "TooManyRequests"
                self._written[path] = time.monotonic()
        return None


@contextmanager
def like_r2(minio):
    with _Server(minio) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
