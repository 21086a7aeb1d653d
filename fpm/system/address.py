"""Where a listener listens."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Address:
    kind: Literal["tcp", "unix", "fd"]
    host: str = ""  # empty for all interfaces
    port: int = 0
    path: str = ""
    fd: int = -1

    def __str__(self) -> str:
        if self.kind == "unix":
            return f"unix:{self.path}"
        if self.kind == "fd":
            return f"fd://{self.fd}"
        host = f"[{self.host}]" if ":" in self.host else self.host or "*"
        return f"{host}:{self.port}"
