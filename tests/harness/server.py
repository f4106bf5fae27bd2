"""A running `gpufetto open`, seen from the browser's side."""

import http.client
import json
import re
import urllib.parse

from . import GPUFETTO


class Server:
    """Runs `gpufetto open` as if over ssh, where it prints its link and starts no browser."""

    def __init__(self, lab, *arguments, ui="https://ui.example", command=(GPUFETTO, "open")):
        command = [*command, *arguments, "--ui", ui, "--port", "0"]
        self.process = lab.spawn(*command, env={"SSH_CONNECTION": "1", "BROWSER": ""})
        self.lab, self.said = lab, []
        for line in self.process.stderr:
            self.said.append(line.strip())
            if "local network" in line:
                break
        assert "local network" in self.said[-1], self.said
        self.link = self.said[-2]

    def get(self, url, **headers):
        address = urllib.parse.urlsplit(url)
        connection = http.client.HTTPConnection(address.netloc)
        connection.request("GET", address.path, headers=headers)
        return connection.getresponse()

    def parameters(self):
        address, query = self.get(self.link).headers["Location"].split("?")
        assert address == "https://ui.example/#!/"
        return dict(urllib.parse.parse_qsl(query))

    def view(self):
        return tuple(int(self.parameters()[name]) for name in ["visStart", "visEnd"])

    def arguments(self, command):
        """Returns the arguments of each call that the link makes to one of the UI's commands."""
        commands = json.loads(self.parameters()["startupCommands"])
        return [it["args"] for it in commands if it["id"] == f"dev.perfetto.{command}"]

    def pinned(self, paths):
        """Returns those of the rows at `paths` that the UI would pin, in its order."""
        return [
            path
            for pattern, subject in self.arguments("PinTracksByRegex")
            for path in paths
            if re.search(pattern, path if subject == "path" else path.split(" > ")[-1])
        ]

    def fetch(self):
        """Gets the trace as the UI does, which ends the server."""
        return self.get(self.parameters()["url"], Origin="https://ui.example").read()

    def load(self, **options):
        path = self.lab.folder / f"served{next(self.lab.numbers)}.pftrace"
        path.write_bytes(self.fetch())
        return self.lab.load(path, **options)
