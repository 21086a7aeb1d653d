"""A real nginx in front of a test's server."""

import os
import re
import shutil
import socket
import subprocess
import uuid

from tests.harness.clients import connect
from tests.harness.server import ROOT
from tests.harness.waiting import PATIENCE

NGINX = shutil.which("nginx", path=os.environ["PATH"] + ":/usr/sbin")

# Retries are off, so that a request that fpm loses shows as a 502.
LOCATIONS = {
    "http": "proxy_pass http://app; proxy_http_version 1.1; proxy_set_header Host $http_host;"
    'proxy_set_header Connection ""; proxy_next_upstream off;',
    "fastcgi": "fastcgi_pass app; include /etc/nginx/fastcgi_params; fastcgi_keep_conn on;"
    "fastcgi_next_upstream off;",
    "uwsgi": "uwsgi_pass app; include /etc/nginx/uwsgi_params; uwsgi_next_upstream off;",
}


def readme_site(socket_path):
    """The README's nginx snippet, pointed at another socket."""
    snippet = re.search(r"```nginx\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    return re.sub(r"unix:[^;:\s]+", f"unix:{socket_path}", snippet)


class Nginx:
    """`upstream` is one address or several, and is named `app`.

    `site` is the inside of the server block, and by default passes everything by `protocol`.
    """

    def __init__(
        self, folder, upstream, protocol="http", keepalive=True, site=None, http="", user="root"
    ):
        self.folder = folder / f"nginx-{uuid.uuid4().hex[:8]}"
        self.folder.mkdir()
        location = LOCATIONS[protocol]
        if not keepalive:
            location = re.sub('fastcgi_keep_conn on;|proxy_set_header Connection "";', "", location)
        upstreams = [upstream] if isinstance(upstream, str) else upstream
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        # nginx takes over a socket that it inherits, so no port is chosen and then raced for.
        with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
            listener.setblocking(False)
            self.address = f"127.0.0.1:{listener.getsockname()[1]}"
            (self.folder / "nginx.conf").write_text(f"""
                daemon off; pid nginx.pid; error_log error.log warn;
                {f"user {user};" if os.geteuid() == 0 else ""}
                worker_rlimit_nofile 16384;
                events {{ worker_connections 8192; }}
                http {{
                    access_log off; client_max_body_size 0; keepalive_requests 1000000;
                    {" ".join(f"{kind}_temp_path {kind};" for kind in kinds)}
                    {http}
                    upstream app {{
                        {" ".join(f"server {address};" for address in upstreams)}
                        {"keepalive 32;" if keepalive and protocol != "uwsgi" else ""}
                    }}
                    server {{
                        listen {self.address} backlog=4096;
                        {site or f"location / {{ {location} }}"}
                    }}
                }}
            """)
            command = [NGINX, "-p", self.folder, "-c", "nginx.conf", "-e", "error.log"]
            self.process = subprocess.Popen(
                command, pass_fds=[listener.fileno()], env={"NGINX": f"{listener.fileno()};"}
            )
        self.url = f"http://{self.address}"

    @property
    def log(self):
        path = self.folder / "error.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def connect(self):
        return connect(self.address)

    def request(self, *arguments, **options):
        with self.connect() as client:
            return client.request(*arguments, **options)

    def get(self, target="/", **options):
        return self.request("GET", target, **options)

    def finish(self):
        self.process.terminate()
        self.process.wait(PATIENCE)
        print(self.log[-5000:])
