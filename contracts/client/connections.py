"""Why a connection to a peer or a ledger failed, in words that name the one at fault.

They are our own, since aiohttp's may quote a password.
"""

import errno
import os
import re
from collections.abc import Iterable

import aiohttp
from yarl import URL

INSPECTED = (
    "a proxy, firewall or load balancer on the way inspects TLS, and shows a certificate of its own"
)
_UNKNOWN_ISSUER = (2, 19, 20, 21)
"""OpenSSL's codes for a certificate from an authority that is not trusted."""
_SCHEMES = ("NTLM", "Negotiate", "Kerberos", "Digest")


def has_unknown_issuer(error: aiohttp.ClientConnectorCertificateError) -> bool:
    return getattr(error.certificate_error, "verify_code", 0) in _UNKNOWN_ISSUER


def certificate_fault(error: aiohttp.ClientConnectorCertificateError) -> str:
    return getattr(error.certificate_error, "verify_message", "it is malformed")


def proxy_refusal(status: int, challenges: Iterable[str], proxy: URL) -> str:
    """`challenges` are its Proxy-Authenticate headers."""
    if status == 403:
        return "the proxy forbids that address (403); many allow only port 443 unless told"
    if status in (502, 503, 504):
        return f"the proxy cannot reach it ({status})"
    if status != 407:
        return f"the proxy answered {status}"
    unquoted = re.sub(r'"[^"]*"', "", ",".join(challenges))
    offered = set(re.findall(r"(?:^|,)\s*(\w+)", unquoted.lower()))
    wanted = [scheme for scheme in _SCHEMES if scheme.lower() in offered]
    if wanted and "basic" not in offered:
        return (
            f"the proxy wants {' or '.join(wanted)} authentication, and fedjury has only Basic; "
            "use a local relay that has it, such as Px, as the proxy"
        )
    if proxy.user:
        return "the proxy refuses the user name and password (407)"
    return "the proxy wants a user name and password (407); put them in its URL"


def connection_fault(error: Exception, proxy: URL | None) -> str:
    """Empty if the far end was reached, since only the caller knows what it should have done."""
    if proxy and isinstance(error, aiohttp.ClientHttpProxyError):
        challenges = error.headers.items() if error.headers else ()
        asked = (value for name, value in challenges if name.lower() == "proxy-authenticate")
        return proxy_refusal(error.status, asked, proxy)
    if isinstance(error, aiohttp.ClientResponseError) and error.request_info.method == "CONNECT":
        return "what answers at the proxy's address is no HTTP proxy"
    if not isinstance(error, aiohttp.ClientConnectorError):
        return ""
    at_proxy = proxy is not None and (error.host, error.port) == (proxy.raw_host, proxy.port)
    match error:
        case aiohttp.ClientConnectorDNSError():
            whose = "the proxy's" if at_proxy else "the"
            return f"{whose} host name {error.host} is not known"
        case aiohttp.ClientConnectorCertificateError() if at_proxy:
            return (
                f"the proxy's own certificate is not trusted here ({certificate_fault(error)}); "
                "name its authority's file in SSL_CERT_FILE"
            )
        case aiohttp.ClientConnectorSSLError() if at_proxy:
            return "the proxy does not speak TLS; begin its URL with http://"
        case aiohttp.ClientSSLError():
            return ""
    if error.errno == errno.ECONNREFUSED:
        cause = "nothing accepts connections there"
    elif error.errno in errno.errorcode:
        cause = os.strerror(error.errno or 0).lower()
    else:
        cause = "the connection broke off"
    return f"the proxy cannot be reached ({cause})" if at_proxy else cause
