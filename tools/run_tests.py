"""Runs `bazel test //...`, with any further arguments, and ends with a count of the test cases."""

import collections
import json
import pathlib
import subprocess
import sys
import tempfile
import urllib.parse
from collections.abc import Iterable
from xml.etree import ElementTree

from tools import pinned


def _outcome(case: ElementTree.Element) -> str:
    tags = {child.tag for child in case}
    return "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"


def count_cases(events: Iterable[str]) -> collections.Counter[str]:
    """Counts outcomes in the JUnit reports that Bazel's build events name."""
    counts: collections.Counter[str] = collections.Counter()
    for event in map(json.loads, events):
        for output in event.get("testResult", {}).get("testActionOutput", []):
            if output["name"] == "test.xml":
                path = urllib.parse.unquote(output["uri"].removeprefix("file://"))
                counts.update(map(_outcome, ElementTree.parse(path).iter("testcase")))
    return counts


def main() -> int:
    with tempfile.NamedTemporaryFile(suffix=".json") as events:
        options = [f"--build_event_json_file={events.name}", *sys.argv[1:]]
        bazel = subprocess.run([*pinned.command("bazel"), "test", "//...", *options])
        counts = count_cases(pathlib.Path(events.name).read_text().splitlines())
    if counts["skipped"]:
        print(f"{counts['skipped']} skipped")
    # A broken build, or a crash after the last case, must not read as a clean run.
    print(f"{counts['passed']} passed, {max(counts['failed'], int(bazel.returncode != 0))} failed")
    return bazel.returncode


if __name__ == "__main__":
    sys.exit(main())
