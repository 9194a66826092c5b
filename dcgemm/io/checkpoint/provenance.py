"""The record of the call that made an output, and what makes two calls the same. See docs/formats.md."""

from collections.abc import Container

from dcgemm.io.zarr.metadata import Json

FORMAT = 1
ATTRIBUTE = "dcgemm"

_NOT_OF_THE_CALL = {"format", "version", "run", "result", "verification", "unfinished", "applied"}
_STRICTER = ("method", "4m", "auto"), ("missing", "error", "fill")  # option, earlier value, later value


def is_served(name: str, earlier: object, later: object) -> bool:
    """Say whether work that was done with one value of a parameter will do for another."""
    return earlier == later or (name, earlier, later) in _STRICTER


def record_in(attributes: Json) -> Json:
    record = attributes.get(ATTRIBUTE)
    return record if isinstance(record, dict) else {}


def parameters(record: Json) -> Json:
    """All that decides the result, but for the operands."""
    return {
        key: value for key, value in record.items() if key not in {*_NOT_OF_THE_CALL, "operands", "missing"}
    }


def difference(earlier: Json, call: Json, trusted: Container[str] = ()) -> str | None:
    """Say why an earlier call's work does not serve this one, if so. `trusted` operands may differ."""
    if "operands" not in earlier:
        return "its record of the call is missing or damaged"
    was, now = parameters(earlier), parameters(call)
    for name in sorted(was.keys() | now.keys()):
        if not is_served(name, was.get(name), now.get(name)):
            known = (
                "has changed" if name in ("attrs", "coordinates", "out", "key") else f"was {was.get(name)!r}"
            )
            return f"{name} {known}"
    if call.get("missing") == "error" != earlier.get("missing"):
        return "absent chunks were allowed then"
    for name in sorted(earlier["operands"].keys() | call["operands"].keys()):
        was, now = earlier["operands"].get(name), call["operands"].get(name)
        if not was or not now:
            return f"{name} was {'given' if was else 'not given'}"
        if name in trusted:
            continue
        if not now.get("fingerprint"):
            causes = "it is a Dask array, or generated without a key, or its store cannot be listed"
            return f"{name} cannot be identified ({causes})"
        if was["path"] != now["path"]:
            return f"{name} was {was['path'] or 'in memory'}"
        if was.get("view") != now.get("view"):
            return f"{name} was viewed as {was.get('view', 'it is stored')}"
        if was != now:
            return f"{name} has changed since"
    return None
