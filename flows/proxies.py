"""Keeping calls to servers on this machine away from the user's HTTP proxy."""

import os
from urllib.request import getproxies

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def bypass_for_loopback() -> None:
    """Prefect's and MLflow's clients, and the processes that we start, all read this from the environment."""
    proxies = getproxies()
    hosts = [host.strip() for host in proxies.pop("no", "").split(",") if host.strip()]
    if proxies and "*" not in hosts:
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(dict.fromkeys([*hosts, *_LOOPBACK]))
