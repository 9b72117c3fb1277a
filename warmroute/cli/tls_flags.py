"""The flags that encrypt the links between routers and workers."""

import os
from typing import Any

import click

from warmroute.cli.flags import flag, together
from warmroute_host.tls import CertificateFiles, link_context, read_authorities
from warmroute_proto.errors import StartError


def read_authority_file(_context: click.Context, _parameter: click.Parameter, path: str | None) -> bytes:
    try:
        return read_authorities(os.path.expanduser(path)) if path else b""
    except StartError as error:
        raise click.BadParameter(str(error)) from None


cluster_authority_flag = flag(
    "--cluster-tls-ca",
    metavar="FILE",
    callback=read_authority_file,
    help="Call workers and mirrors only over TLS, and trust the PEM certificates in this file.",
)

cluster_certificate_flags = together(
    flag("--cluster-tls-cert", metavar="FILE", help="Answer routers only over TLS, with this PEM certificate."),
    flag("--cluster-tls-key", metavar="FILE", help="That certificate's key, unless its file has that too."),
)


def cluster_certificate(given: dict[str, Any]) -> CertificateFiles | None:
    """Its paths are absolute, since Ray's workers have a working folder of their own."""
    cert = _absolute(given["cluster_tls_cert"])
    key = _absolute(given["cluster_tls_key"])
    if key and not cert:
        raise click.UsageError("--cluster-tls-key needs --cluster-tls-cert")
    return CertificateFiles(cert, key) if cert else None


def check_own_links(certificate: CertificateFiles | None, authorities: bytes) -> None:
    """`serve` is both ends of its links, so it can tell before any model loads whether they would open."""
    if bool(certificate) != bool(authorities):
        raise click.UsageError("serve needs both --cluster-tls-cert and --cluster-tls-ca, or neither")
    if certificate:
        try:
            distrust = certificate.load().find_distrust(link_context(authorities))
        except StartError as error:
            raise click.ClickException(str(error)) from None
        if distrust:
            raise click.ClickException(f"--cluster-tls-ca does not vouch for {certificate.cert} ({distrust})")


def _absolute(path: str | None) -> str:
    return os.path.abspath(os.path.expanduser(path)) if path else ""
