"""A strict check of a file against the Trace Event format, and against what Perfetto asks beyond it."""

import collections
import gzip
import json
import math
from pathlib import Path

_COMMON = {"ph", "name", "pid", "tid"}
# For each phase of the format that we write: the fields that it must have, and those that it may.
_FIELDS = {
    "X": ({"cat", "ts", "dur"}, {"args"}),
    "b": ({"cat", "ts", "id2"}, {"args"}),
    "e": ({"cat", "ts", "id2"}, {"args"}),
    "i": ({"cat", "ts", "s"}, {"args"}),
    "C": ({"ts", "args"}, set()),
    "M": ({"args"}, set()),
}
_METADATA = {
    "process_name": ("name", str),
    "thread_name": ("name", str),
    "process_sort_index": ("sort_index", int),
    "thread_sort_index": ("sort_index", int),
}


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def read_trace(path):
    """The checked events, each with the names of its `process` and `thread`, and each async pair as one."""
    data = Path(path).read_bytes()
    document = json.loads(gzip.decompress(data) if str(path).endswith(".gz") else data, parse_constant=_refuse)
    assert document.keys() <= {"traceEvents", "displayTimeUnit", "otherData"}
    assert document["displayTimeUnit"] in ("ms", "ns")
    return checked(document["traceEvents"])


def checked(events):
    for event in events:
        _check_fields(event)
    names = {(e["name"], e["pid"], e["tid"]): e["args"].get("name") for e in events if e["ph"] == "M"}
    owners = {event["tid"]: event["pid"] for event in events}
    assert all(owners[event["tid"]] == event["pid"] for event in events), "two processes share a thread"
    # A viewer sorts by time, and keeps the file's order among equals.
    timed = sorted((event for event in events if event["ph"] != "M"), key=lambda event: event["ts"])
    stacks, begun, counted, found = collections.defaultdict(list), {}, set(), []
    for event in map(dict, timed):
        phase, pid, tid, start = event["ph"], event["pid"], event["tid"], event["ts"]
        event["process"], event["thread"] = names.get(("process_name", pid, pid)), names.get(("thread_name", pid, tid))
        assert event["process"] and (event["thread"] or phase not in "Xi"), f"no name for the place of {event}"
        if phase == "X":
            stack = stacks[tid]
            while stack and stack[-1]["ts"] + stack[-1]["dur"] <= start:
                stack.pop()
            assert not stack or start + event["dur"] <= stack[-1]["ts"] + stack[-1]["dur"], f"{event} does not nest"
            event["parent"] = stack[-1]["name"] if stack else None
            stack.append(event)
        elif phase in "be":
            key = (pid, event["cat"], event["id2"]["local"], event["name"])
            assert (key in begun) == (phase == "e"), f"{event} is out of its pair"
            if phase == "e":
                begun[key]["dur"] = start - begun[key]["ts"]
                del begun[key]
                continue
            begun[key] = event
        elif phase == "C":
            assert (pid, event["name"], start) not in counted, f"{event} is counted twice"
            counted.add((pid, event["name"], start))
        found.append(event)
    assert not begun, f"{begun} never end"
    return found


def _check_fields(event):
    needed, allowed = _FIELDS[event["ph"]]
    assert _COMMON | needed <= event.keys() <= _COMMON | needed | allowed, f"wrong fields in {event}"
    assert all(type(event[key]) is int and 0 < event[key] < 2**31 for key in ("pid", "tid")), event
    assert all(type(event[key]) is int and 0 <= event[key] < 2**53 for key in ("ts", "dur") if key in event), event
    assert all(type(event[key]) is str and event[key] for key in ("name", "cat") if key in event), event
    assert type(args := event.get("args", {})) is dict, event
    assert event.get("s", "t") in ("g", "p", "t"), event
    if "id2" in event:
        assert list(event["id2"]) == ["local"] and type(event["id2"]["local"]) is str, event
    if event["ph"] == "C":
        assert args and all(type(v) in (int, float) and math.isfinite(v) for v in args.values()), event
    if event["ph"] == "M":
        key, kind = _METADATA[event["name"]]
        assert list(args) == [key] and type(args[key]) is kind, event
