"""A receiver for Apprise's `json://`, on loopback."""

import contextlib
import json
import subprocess
import sys
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer


@contextlib.contextmanager
def receiving(status=200):
    """Give the port, and the list that gets each message with its path."""
    messages = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            messages.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.server_port, messages
        finally:
            server.shutdown()


def serve(file):
    """Within a network namespace: print the port, and then keep the messages in a file."""
    with receiving() as (port, messages):
        print(port, flush=True)
        while True:
            time.sleep(0.05)
            while messages:
                with open(file, "a") as kept:
                    print(json.dumps(messages.pop(0)[1]), file=kept)


@contextlib.contextmanager
def receiving_on(cluster, host):
    """Give the port on a host's loopback, and a function that returns the messages so far."""
    file = cluster.folder / f"messages-{uuid.uuid4().hex}"
    file.touch()
    with subprocess.Popen([*cluster.enter(host), sys.executable, __file__, file], stdout=subprocess.PIPE) as server:
        try:
            yield int(server.stdout.readline()), lambda: list(map(json.loads, file.read_text().splitlines()))
        finally:
            server.kill()


if __name__ == "__main__":
    serve(sys.argv[1])
