"""Certificates and TLS contexts, with errors that name the cause."""

import base64
import re
import ssl
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from warmroute_proto.errors import StartError, one_line

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----([A-Za-z0-9+/=\s]+)-----END CERTIFICATE-----")


@dataclass(frozen=True)
class CertificateFiles:
    cert: str
    """A PEM file: the certificate, and then any intermediate ones."""
    key: str = ""
    """Empty if the certificate's file has the key too."""

    def load(self) -> "Identity":
        """Raises StartError."""
        key = self.key or self.cert
        certificates = _certificates_in(self.cert)
        read_file(key)  # OpenSSL would not say which file it cannot read.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            # An empty password, since OpenSSL would otherwise ask the terminal for one.
            context.load_cert_chain(self.cert, key, password="")
        except ssl.SSLError as error:
            needs = f"a PEM certificate in {self.cert} and its unencrypted key in {key}"
            raise StartError(f"TLS needs {needs}: {one_line(error)}") from None
        return Identity(context, certificates[0])


@dataclass(frozen=True)
class Identity:
    """What the accepting end of a connection shows."""

    context: ssl.SSLContext
    certificate: bytes
    """In DER, as its peers get it."""

    def find_distrust(self, client: ssl.SSLContext) -> str | None:
        """Why such a client would refuse it, from a handshake in memory."""
        to_client, to_server = ssl.MemoryBIO(), ssl.MemoryBIO()
        caller = client.wrap_bio(to_client, to_server)
        callee = self.context.wrap_bio(to_server, to_client, server_side=True)
        try:
            for end in (caller, callee, caller):
                with suppress(ssl.SSLWantReadError):
                    end.do_handshake()
        except ssl.SSLError as error:
            return describe_failure(error)
        return None


def read_file(path: str) -> bytes:
    """Raises StartError."""
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise StartError(f"cannot read {path} for TLS: {error.strerror}") from None


def read_authorities(path: str) -> bytes:
    """The certificates of a PEM file, end to end in DER, and no key that it may hold. Raises StartError."""
    authorities = b"".join(_certificates_in(path))
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=authorities)
    except ssl.SSLError:
        raise StartError(f"{path} has a damaged certificate") from None
    return authorities


@cache
def link_context(authorities: bytes) -> ssl.SSLContext:
    """For calling workers. Their addresses change, so no name is checked: the cluster's secret tells who answers."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.load_verify_locations(cadata=authorities)
    return context


@cache
def https_context(authorities: bytes) -> ssl.SSLContext:
    """Without `authorities`, it trusts those of the system."""
    context = ssl.create_default_context(cadata=authorities or None)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


def describe_failure(error: ssl.SSLError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"certificate verify failed: {error.verify_message.rstrip('.')}"
    return f"no TLS handshake: {error.reason or one_line(error)}"


def _certificates_in(path: str) -> list[bytes]:
    """In DER. Raises StartError."""
    try:
        certificates = [base64.b64decode(text) for text in _CERTIFICATE.findall(read_file(path))]
    except ValueError:
        raise StartError(f"{path} has a damaged certificate") from None
    if not certificates:
        raise StartError(f"TLS needs a PEM certificate in {path}, which has none")
    return certificates
