"""What Redis's errors mean for whoever runs it."""

from warmroute_index.sentinel import SENTINEL_FORM

_CLUSTER_MODE = "it runs in cluster mode, which warmroute does not support; use a single primary, or Sentinel"
_ACL = "its ACL is too narrow for warmroute, whose user needs ~warmroute:* +@scripting +@hash +time +unlink"

_CAUSES = {
    "no-cluster": _CLUSTER_MODE,
    "MOVED ": _CLUSTER_MODE,
    "CLUSTERDOWN ": _CLUSTER_MODE,
    "READONLY ": "it is a replica, not the primary",
    "unknown command 'EVAL": f"it runs no scripts; if it is a Sentinel, write {SENTINEL_FORM}",
    "NOPERM ": _ACL,
    "can't run this command": _ACL,
    "ACL failure": _ACL,
}
"""By a part of the error's text, which differs a little between versions."""


def describe_refusal(text: str) -> str:
    cause = next((cause for part, cause in _CAUSES.items() if part in text), text)
    return f"{cause} ({text})" if cause is _ACL else cause
