"""The entry point of the process that reads the URLs of `--notify`, or sends a message to each, by Apprise."""

from __future__ import annotations

import json
import sys
from concurrent.futures import ThreadPoolExecutor

_KINDS = {"succeeded": "success", "failed": "failure"}


def main() -> None:
    """Read the request from standard input, and print the index of each URL that went well."""
    import apprise

    request = json.load(sys.stdin)
    message = request["message"]
    asset = apprise.AppriseAsset(app_id="Hostler", app_desc="Hostler")

    def send(index: int, service: apprise.Apprise) -> None:
        if message is None or service.notify(
            title=message["title"],
            body=message["body"],
            notify_type=apprise.NotifyType(_KINDS.get(message["status"], "warning")),
            body_format=apprise.NotifyFormat.TEXT,
        ):
            print(f"{index}\n", end="", flush=True)

    with ThreadPoolExecutor() as pool:  # So that a service that hangs holds up no other.
        for index, url in enumerate(request["urls"]):
            if (service := apprise.Apprise(asset=asset)).add(url):
                pool.submit(send, index, service)
