"""Credentials that may do less than everything."""

import http.client
import http.server
import re
import threading

import pytest
from programs import ckpt_json
from trainers import persist_steps

DENIED = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


@pytest.fixture
def deny(bucket):
    """Puts a proxy before the server, since that has no policies. It denies the requests that match."""
    patterns = []

    class Proxy(http.server.BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, content = 403, [("Content-Length", len(DENIED))], DENIED
            if not any(re.match(pattern, f"{self.command} {self.path}") for pattern in patterns):
                server = http.client.HTTPConnection("127.0.0.1", bucket.port, timeout=30)
                server.request(self.command, self.path, body, dict(self.headers))
                answer = server.getresponse()
                status, headers, content = answer.status, answer.getheaders(), answer.read()
            self.send_response(status)
            for name, value in headers:
                if name != "Transfer-Encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

        do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = relay  # noqa: N815

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever).start()
        config = bucket.rclone_config
        config.write_text(config.read_text().replace(f":{bucket.port}", f":{proxy.server_port}"))
        yield patterns.append
        proxy.shutdown()


def doctor_on_remote(bucket, socket, tmp_path, status):
    (socket.parent / "empty.toml").write_text(f'remote.url = "{bucket.url}"')
    (found,) = [each for each in ckpt_json("doctor", tmp_path, status=status) if each["check"] == "remote"]
    return found


def test_uploads_need_no_right_to_create_buckets(run, bucket, deny, socket, tmp_path):
    deny(r"PUT /bucket/?(\?|$)")
    persist_steps(run, [1], **bucket.options())
    assert bucket.steps() == [1]
    before = bucket.contents()
    assert doctor_on_remote(bucket, socket, tmp_path, 0)["verdict"] == "ok"
    assert bucket.contents() == before and list(bucket.files.parent.iterdir()) == [bucket.files]


@pytest.mark.parametrize(
    ("method", "fault"), [("PUT", "cannot upload to"), ("DELETE", "cannot remove files")]
)
def test_the_doctor_finds_credentials_that_may_not_write(bucket, deny, socket, tmp_path, method, fault):
    deny(method)
    found = doctor_on_remote(bucket, socket, tmp_path, 1)
    assert fault in found["finding"] and "credentials" in found["cure"]
