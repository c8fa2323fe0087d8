"""A real Chromium without a screen or a network, driven through its DevTools pipe."""

import base64
import json
import os
import select
import shutil
import signal
import subprocess

import pytest
from namespaces import isolated

TIMEOUT = 120


class Browser:
    def __init__(self, profile):
        if not shutil.which("chromium"):
            pytest.skip("chromium is not installed")
        # Chromium's own sandbox does not start under root. It reads commands from descriptor 3.
        options = "--headless --no-sandbox --disable-gpu --no-zygote --remote-debugging-pipe --no-first-run"
        command = f'exec chromium {options} --user-data-dir="$0" about:blank 3<&0 4>&1 </dev/null >/dev/null'
        self._process = subprocess.Popen(
            [*isolated("--net"), "sh", "-c", command, profile],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "HOME": str(profile)},
            start_new_session=True,
        )
        self._unread, self._last_id, self._session = b"", 0, {}
        self.events = []

    def close(self):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], TIMEOUT)[0], "Chromium does not answer"
            more = os.read(self._process.stdout.fileno(), 1 << 20)
            assert more, "Chromium has ended"
            self._unread += more
        text, _, self._unread = self._unread.partition(b"\0")
        message = json.loads(text)
        self.events += [message] * ("method" in message)
        return message

    def call(self, method, **params):
        self._last_id += 1
        request = {"id": self._last_id, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        while (answer := self._receive()).get("id") != self._last_id:
            pass
        assert "error" not in answer, answer
        return answer["result"]

    def events_of(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def open(self, path):
        if not self._session:
            target = self.call("Target.createTarget", url="about:blank")
            self._session = self.call("Target.attachToTarget", **target, flatten=True)
            for domain in ("Page", "Network", "Log"):
                self.call(f"{domain}.enable")
        self.look_like()
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not (self.events_of("Network.loadingFinished") and self.events_of("Page.loadEventFired")):
            self._receive()

    def look_like(self, scheme="light", width=1200):
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        size = {"width": width, "height": 800}
        self.call("Emulation.setDeviceMetricsOverride", **size, deviceScaleFactor=1, mobile=False)

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def each(self, selector, expression="element.textContent"):
        """The expression's value for each `element` that the selector finds."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{found}.map(element => {expression})")

    def screenshot(self):
        """The whole page, as PNG."""
        return base64.b64decode(self.call("Page.captureScreenshot", captureBeyondViewport=True)["data"])
