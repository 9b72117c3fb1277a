from types import SimpleNamespace

import trustme


def write_certificates(folder, authority=None):
    """The paths of an authority's certificate, and of a certificate and key for loopback, apart and in one file."""
    folder.mkdir(exist_ok=True)
    authority = authority or trustme.CA()
    issued = authority.issue_cert("127.0.0.1", "localhost")
    blobs = {"ca": authority.cert_pem, "cert": issued.cert_chain_pems[0], "key": issued.private_key_pem}
    blobs["both"] = issued.private_key_and_cert_chain_pem
    for name, blob in blobs.items():
        blob.write_to_path(folder / f"{name}.pem")
    return SimpleNamespace(**{name: str(folder / f"{name}.pem") for name in blobs})
