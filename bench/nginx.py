"""An nginx in front of a server's unix socket."""

import getpass
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.processes import running, wait_until
from bench.servers import Protocol

PROGRAM = shutil.which("nginx") or "/usr/sbin/nginx"
SCRIPT = Path(__file__).parent / "apps" / "fixed.php"
MODULES = {"http": "proxy", "fastcgi": "fastcgi", "uwsgi": "uwsgi"}


def location(protocol: Protocol, kept: bool) -> str:
    if protocol == "http":
        reuse = 'proxy_http_version 1.1; proxy_set_header Connection "";' if kept else ""
        return f"proxy_pass http://app; proxy_set_header Host $host; {reuse}"
    if protocol == "fastcgi":
        return f"""
            fastcgi_pass app;
            include /etc/nginx/fastcgi_params;
            fastcgi_param SCRIPT_FILENAME {SCRIPT};
            fastcgi_keep_conn {"on" if kept else "off"};"""
    return "uwsgi_pass app; include /etc/nginx/uwsgi_params;"


@contextmanager
def in_front(upstream: Path, port: int, protocol: Protocol, kept: bool) -> Iterator[None]:
    """Retries are off, so that a lost request shows, and bodies pass without touching disk."""
    folder = upstream.parent / f"nginx-{port}"
    folder.mkdir()
    module = MODULES[protocol]
    temp_paths = (
        f"{name}_temp_path {name};" for name in ("client_body", "scgi", *MODULES.values())
    )
    config = f"""
        {f"user {getpass.getuser()};" if os.geteuid() == 0 else ""}
        daemon off;
        pid nginx.pid;
        events {{ worker_connections 8192; }}
        http {{
            {" ".join(temp_paths)}
            access_log off;
            client_max_body_size 0;
            keepalive_requests 100000000;
            upstream app {{
                server unix:{upstream} max_fails=0;
                {"keepalive 64; keepalive_requests 100000000;" if kept else ""}
            }}
            server {{
                listen 127.0.0.1:{port} backlog=4096;
                location / {{
                    {location(protocol, kept)}
                    {module}_next_upstream off;
                    {module}_request_buffering off;
                    {module}_max_temp_file_size 0;
                    {module}_buffers 16 64k;
                }}
            }}
        }}"""
    (folder / "nginx.conf").write_text(config)
    command = [PROGRAM, "-p", str(folder), "-c", "nginx.conf", "-e", "stderr"]
    with running(command, folder / "nginx.log"):
        wait_until((folder / "nginx.pid").exists, "nginx to listen")
        yield
