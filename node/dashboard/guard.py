"""Keeps other web pages away from the dashboard."""

import ipaddress
from collections.abc import Mapping

from fedjury.node.dashboard.assets import live_policy


def headers() -> dict[str, str]:
    """For every response, refusals too."""
    return {
        "Content-Security-Policy": live_policy(),
        "X-Frame-Options": "DENY",
        "X-Content-Type-Options": "nosniff",
        "Cross-Origin-Resource-Policy": "same-origin",
        "Cross-Origin-Opener-Policy": "same-origin",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-store",
        "Server": "fedjury",
    }


def refusal(request: Mapping[str, str], own_name: str) -> str:
    """Why a request with these headers is not answered; empty if it is."""
    host = request.get("Host", "")
    if not _cannot_be_rebound(host, own_name):
        return "Open the dashboard by its IP address, or by the name that node.toml gives it."
    is_foreign = request.get("Sec-Fetch-Site", "none") not in ("none", "same-origin")
    follows_link = request.get("Sec-Fetch-Dest") == "document"
    origin = request.get("Origin", f"//{host}").partition("//")[2]
    if (is_foreign and not follows_link) or origin != host:
        return "Other web pages may not read the dashboard."
    return ""


def _cannot_be_rebound(host: str, own_name: str) -> bool:
    """Whoever owns a name can point it at this machine. The port is free, for SSH tunnels."""
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return bool(name) and name.lower() in ("localhost", own_name.lower())
    return True
