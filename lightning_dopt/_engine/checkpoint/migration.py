"""Older formats as the next.

Format 1 kept all of a rule's plain state under ``extra``, and had no general form for an exchange in flight. Rules are
told apart by what they saved and not by their names, since users' subclasses saved the same. ``extra`` stays as it is,
for those subclasses' own keys. It has no ``values``, ``optimizers``, ``replay``, ``in_flight`` or ``clients``. Gossip's
model in flight is under ``sent`` in its worker's record, and a delayed round is in ``state`` as each worker's pending
``correction``.

Format 2 has no ``run``, ``undeclared``, ``beside`` or ``unsaved``, and its ``replay`` holds the samples themselves. It
has ``streams`` in place of ``places``.
"""

from typing import Any

from lightning_dopt._engine.comm.layout import Layout
from lightning_dopt._engine.data.streams import NO_PLACE


def from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    extra = old["extra"] if isinstance(old["extra"], dict) else {}
    new: dict[str, Any] = old | {
        "format": 2,
        "state": dict(old["state"]),
        "values": {},
        "in_flight": {},
        "optimizers": {"outer": extra["outer"]} if "outer" in extra else {},
        "replay": extra if {"memory", "provisional"} <= extra.keys() else None,
        "data": old["data"] | {"order": None},
        "worker_states": old["worker_states"] and {k: _own_copy(record) for k, record in old["worker_states"].items()},
    }
    leaders = [record for record in (new["worker_states"] or {}).values() if "replica" in record]
    _gossip(new, leaders)
    if extra.get("due") is not None and "mean_buffers" in new["state"]:
        _delayed_round(new, leaders, extra["due"])
    if "scoping" in extra:
        new["values"]["scoping"] = {"growth": extra["scoping"]}
    if "batches_taken" in extra:
        new["clients"] = {"batches_taken": extra["batches_taken"], "scale": extra.get("scale")}
    if {"losses", "counts", "table"} <= extra.keys() and isinstance(extra["counts"], dict):
        table = extra["table"] or {"lowest": None, "order": None}
        new["values"]["search"] = {"losses": extra["losses"], "lowest": table["lowest"], **extra["counts"]}
        new["data"]["order"] = table["order"]
    return new


def _own_copy(record: dict[str, Any]) -> dict[str, Any]:
    if "replica" not in record:
        return record
    return record | {"replica": record["replica"] | {"state": dict(record["replica"].get("state", {}))}}


def _gossip(new: dict[str, Any], leaders: list[dict[str, Any]]) -> None:
    if "last_mean" in new["state"]:
        new["state"]["mixing/last_mean"] = new["state"]["last_mean"]
    for record in leaders:
        if "sent" in record:
            record["replica"]["state"] |= dict.fromkeys(["mixing/sent", "mixing/sent_buffers"], record.pop("sent"))
            new["in_flight"]["mixing"] = {"number": None}


def _delayed_round(new: dict[str, Any], leaders: list[dict[str, Any]], due: int) -> None:
    """The mean had arrived and stepped the global model, and each worker held that model less what it had sent."""
    groups = new["workers"] // new["sharing"]
    model = new["state"]["global"]
    new["values"]["round"] = {"due": due, "stepped": True}
    new["in_flight"]["change"] = {"like": "change", "shares": dict.fromkeys(range(groups), 1 / groups), "terms": groups}
    new["state"]["change/mean_buffers"] = new["state"]["mean_buffers"]
    for state in (record["replica"]["state"] for record in leaders):
        state["sent"] = {name: model[name] - correction for name, correction in state["correction"].items()}
        state["change/sent_buffers"] = state["sent_buffers"]


def from_format_2(old: dict[str, Any]) -> dict[str, Any]:
    """The other keys that format 3 adds are read if they are there."""
    data = old["data"]
    streams = data.get("streams") or [[]]
    places = []
    for number, sampler in enumerate(data["samplers"]):
        if data.get("streams") and sampler is None:
            places.append([_stream_place(old, streams, rank, number) for rank in range(len(streams))])
        else:
            places.append([{}])
    new = {
        "places": places,
        "workers": old["workers"],
        "processes": len(data.get("streams", ())) or None,
        "epoch_start": None,
    }
    return old | {"data": {key: value for key, value in data.items() if key != "streams"} | new}


def _stream_place(old: dict[str, Any], streams: list[list[Any]], rank: int, number: int) -> dict[str, Any]:
    """Format 2 counted rows, and each process read its own."""
    saved = streams[rank][number]
    position = old["position"]
    width = len(Layout(old["workers"], len(streams)).workers_of(rank))
    now = {"epoch": position["epoch"], "taken": position["batch"] * width}
    if saved is None:
        return NO_PLACE | {"now": now}
    if not saved["ended"]:
        taken = saved["rows"] * width
        return NO_PLACE | {"now": now | {"taken": taken, "state": saved["state"], "state_at": taken}}
    end = "exhausted" if saved["exhausted"] else "length"
    return NO_PLACE | {"now": now, "before": now | {"taken": 0, "state": saved["state"], "state_at": 1, "end": end}}
