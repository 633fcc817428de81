"""TLS on both ports, and certificates that are renewed while the server runs."""

import http.client
import os
import ssl
import subprocess

import gevent.ssl
import pytest
from tritonclient.utils import InferenceServerException

from served import HOST, ITEMS_ONLY, PROGRAM, connect, eventually, request_of

NAMES = "tls.crt", "tls.key"


def issue(folder):
    folder.mkdir()
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    names = ["-subj", f"/CN={folder.name}", "-addext", f"subjectAltName=IP:{HOST}"]
    files = ["-out", folder / "tls.crt", "-keyout", folder / "tls.key"]
    subprocess.run([*make.split(), *names, *files], check=True, capture_output=True)
    return folder


def flags_of(folder):
    return [*ITEMS_ONLY, "--tls-cert", folder / "tls.crt", "--tls-key", folder / "tls.key"]


def trusting(folder, server, protocol):
    cert = folder / "tls.crt"
    trust = {"root_certificates": str(cert)}
    if protocol == "http":
        trust = {"ssl_context_factory": lambda **_: gevent.ssl.create_default_context(cafile=cert)}
    return server.client(protocol, ssl=True, **trust)


def presented(server):
    """The certificates that new connections to the two ports get."""
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    found = set()
    for protocol in server.ports:
        with context.wrap_socket(connect(server, protocol)) as connection:
            found.add(ssl.DER_cert_to_PEM_cert(connection.getpeercert(binary_form=True)))
    return found


def test_tls(start, protocol, tmp_path):
    pair = issue(tmp_path / "pair")
    server = start(*flags_of(pair))
    assert trusting(pair, server, protocol).call("rank", request_of(1))["user"] == 1
    with pytest.raises((OSError, InferenceServerException, http.client.HTTPException)):
        server.client(protocol).call("rank", request_of(1))


def test_only_a_whole_renewal_is_served_and_open_connections_go_on(start, tmp_path):
    first, second, third = (issue(tmp_path / name) for name in ("first", "second", "third"))
    texts = {folder: (folder / "tls.crt").read_text() for folder in (first, second, third)}
    # Kubernetes mounts a secret so, and renews it by replacing the link ..data.
    (tmp_path / "..data").symlink_to(first)
    for name in NAMES:
        (tmp_path / name).symlink_to(f"..data/{name}")
    server = start(*flags_of(tmp_path))
    clients = [trusting(first, server, protocol) for protocol in server.ports]
    assert all(client.stock.is_server_ready() for client in clients)

    (tmp_path / "..new").symlink_to(second)
    (tmp_path / "..new").rename(tmp_path / "..data")
    eventually("renewed", lambda: presented(server) == {texts[second]})

    (tmp_path / "tls.crt").write_text(texts[third])
    server.await_log("keeping the old certificate: --tls-key: .* is not the certificate's key")
    assert presented(server) == {texts[second]}
    (third / "tls.key").rename(tmp_path / "tls.key")
    eventually("renewed again", lambda: presented(server) == {texts[third]})

    assert server.log().count("keeping the old") == 1
    assert server.log().count("new connections get") == 2
    # The first clients would not trust the certificate of a new connection.
    clients += [trusting(third, server, protocol) for protocol in server.ports]
    assert [client.call("rank", request_of(1))["user"] for client in clients] == [1] * 4


def test_a_key_may_come_through_a_pipe(start, tmp_path):
    pair = issue(tmp_path / "pair")
    key = (pair / "tls.key").rename(tmp_path / "key")
    os.mkfifo(pair / "tls.key")
    with subprocess.Popen(["cp", key, pair / "tls.key"]):
        assert presented(start(*flags_of(pair))) == {(pair / "tls.crt").read_text()}


def test_a_chain_that_is_cut_short_is_refused(tmp_path):
    pair = issue(tmp_path / "pair")
    (pair / "tls.crt").write_text((2 * (pair / "tls.crt").read_text())[:-100])
    command = [PROGRAM, "serve", "--http-port=0", "--grpc-port=0", *flags_of(pair)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2 and "give a whole certificate chain" in done.stderr
