"""Which part of a URL is the app's mount, and which is the path below it."""

import posixpath
from urllib.parse import unquote_to_bytes


def percent_decode(path: str) -> str:
    return unquote_to_bytes(path.encode("latin-1")).decode("latin-1")


def is_under(path: str, prefix: str) -> bool:
    """Whether the path begins with all of the prefix's segments."""
    return path.startswith(prefix) and path[len(prefix) : len(prefix) + 1] in ("", "/")


def below(root: str, path: str) -> str:
    """The path below the root, whether or not a proxy has stripped the root already."""
    return path[len(root) :] if is_under(path, root) else path


def locate(script: str, path_info: str, document: str, target: str) -> tuple[str, str]:
    """Find the mount and the path in SCRIPT_NAME, PATH_INFO, DOCUMENT_URI and REQUEST_URI.

    Sites written for PHP put the URL in any of these, and name a script that the app lacks.
    """
    is_php = script.endswith(".php")
    if path_info:
        if script == path_info == document:
            return "", path_info
        if is_php and not is_under(_requested_path(target), script):
            return _folder(script), path_info  # a rewrite led to the script
        return script.rstrip("/"), path_info
    if is_php and document.endswith("/"):
        return "", document  # fastcgi_index added the script
    if is_php and target and (requested := _requested_path(target)) != script:
        # try_files fell back to the script
        mount = next((m for m in (script, _folder(script)) if is_under(requested, m)), "")
        return mount, requested[len(mount) :]
    if len(document) > len(script) and is_under(document, script):
        return script, document[len(script) :]
    return "", script or "/"


def _folder(script: str) -> str:
    return script.rpartition("/")[0]


def _requested_path(target: str) -> str:
    """The path as nginx matches it: decoded, with dot segments and doubled slashes gone."""
    path = target.partition("?")[0]
    if "%" in path:
        path = percent_decode(path)
    if "/." not in path and "//" not in path:
        return path
    normal = posixpath.normpath("/" + path.lstrip("/"))
    return normal + "/" if path.endswith(("/", "/.", "/..")) and normal != "/" else normal
