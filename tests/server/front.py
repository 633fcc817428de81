"""Stands between a program under test and its servers, as a proxy would."""

import contextlib
import http.client
import http.server
import socket
import ssl
import subprocess
import threading

from served import HOST


def url_of(server):
    return f"http://{HOST}:{server.ports['http']}"


def free_port():
    with socket.socket() as unused:
        unused.bind((HOST, 0))
        return unused.getsockname()[1]


def certificate(folder):
    """Gives the files of a certificate for localhost, and of its key."""
    files = folder / "cert.pem", folder / "key.pem"
    words = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=x"
    more = ["-addext", "subjectAltName=DNS:localhost", "-out", files[0], "-keyout", files[1]]
    subprocess.run([*words.split(), *more], check=True, capture_output=True)
    return files


class Call(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self, server, prefix=""):
        """Gives the status, the body and the headers of the server's answer."""
        assert self.path.startswith(prefix)
        connection = http.client.HTTPConnection(HOST, server.ports["http"], timeout=60)
        with contextlib.closing(connection):
            connection.request(self.command, self.path[len(prefix) :], self.body, self.headers)
            answer = connection.getresponse()
            headers = [pair for pair in answer.getheaders() if pair[0].startswith("Inference")]
            return answer.status, answer.read(), *headers

    def do_POST(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answer = self.server.answer(self)
        if answer is None:
            self.close_connection = True
            return
        status, body, *headers = answer
        self.send_response(status)
        for name, value in [("Content-Length", len(body)), *headers]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST

    def log_message(self, *_):
        pass


class Listener(http.server.ThreadingHTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def front(answer, host=HOST, port=0, tls=None):
    """Gives its port. `answer` gets each Call, and gives None to hang up on it."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with type("Bound", (Listener,), {"address_family": family})((host, port), Call) as listener:
        listener.answer = answer
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*tls)
            listener.socket = context.wrap_socket(listener.socket, server_side=True)
        threading.Thread(target=listener.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield listener.server_address[1]
        finally:
            listener.shutdown()
