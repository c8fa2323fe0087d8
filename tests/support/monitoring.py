"""Reads a daemon's metrics, and gives it a failure to report."""

import urllib.request

from prometheus_client.parser import text_string_to_metric_families

UNWRITABLE = """
    checkpointer = ckptd.Checkpointer(run)
    checkpointer.save(1, state_at(1))
    (run / "packs").rmdir()
    (run / "packs").touch()
    pause()
"""


def fetch(port, path="/metrics"):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}{path}", timeout=60) as response:
        return response.read().decode()


def scrape(port):
    families = text_string_to_metric_families(fetch(port))
    return {sample.name.removeprefix("ckptd_"): sample for family in families for sample in family.samples}
