"""A git server on loopback, which stands in for Google's. It is git's own HTTP back end."""

import os
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def commit(folder):
    """Commit all that a folder has, and return the hash."""
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "gc.auto=0"]
    for arguments in (["init"], ["add", "--all", "--force"], ["commit", "--message=tree"]):
        subprocess.run([*git, *arguments], cwd=folder, check=True, capture_output=True)
    return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=folder, text=True).strip()


def write_pins(file, url, **commits):
    """Write a list of pins, and return the variables under which fabrepro uses it."""
    pins = ", ".join(f"{name}: {{git: '{url}', commit: {commit}}}" for name, commit in commits.items())
    file.write_text(f"kernel_pins: {{{pins}}}\n")
    variables = {name: text for name, text in os.environ.items() if name != "FABREPRO_OFFLINE"}
    return variables | {"FABREPRO_KERNEL_PINS": str(file), "no_proxy": "127.0.0.1"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.on_request()
        path, _, query = self.path.partition("?")
        variables = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(self.server.root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "REQUEST_METHOD": self.command,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
        }
        request = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        reply = subprocess.run(["git", "http-backend"], input=request, env=variables, capture_output=True)
        headers, _, body = reply.stdout.partition(b"\r\n\r\n")
        self.wfile.write(b"HTTP/1.0 200 OK\r\n%b\r\nContent-Length: %d\r\n\r\n" % (headers, len(body)))
        self.wfile.write(body[: len(body) // 2] if self.server.cuts and b"packfile" in body else body)

    def do_POST(self):
        self.do_GET()


@contextmanager
def git_server(root):
    """Serve the repositories under `root`. While `cuts` is set, a download ends halfway."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.cuts, server.on_request = root, False, lambda: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
