"""Putting a value that was read into the objects that the job has, which others may refer to."""

from typing import Any

from . import objects


class Refiller:
    """It changes each object once, so that one which stands in two places does not mix them."""

    def __init__(self) -> None:
        self._changed: dict[int, object] = {}

    def put(self, old: Any, new: Any) -> Any:
        """Returns what is to stand in the place of `old`, which is `old` itself where possible."""
        new = self._keep_objects(old, new)
        if isinstance(new, tuple) and len(getattr(old, "_fields", ())) == len(new) > 0:
            return old._make(new)
        container = isinstance(new, list | set | dict) and isinstance(old, type(new))
        if old is new or not container or not self.is_first(old):
            return new
        old.clear()
        (old.extend if isinstance(new, list) else old.update)(new)
        return old

    def is_first(self, value: object) -> bool:
        """Whether it has yet to be changed. From now on it counts as changed."""
        first = id(value) not in self._changed
        self._changed[id(value)] = value
        return first

    def _keep_objects(self, old: Any, new: Any) -> Any:
        """Generators and the like stay the job's own, at any depth of `new`."""
        if old is new:
            return new
        if isinstance(old, dict) and isinstance(new, dict):
            for key in new.keys() & old.keys():
                new[key] = self._keep_objects(old[key], new[key])
        elif isinstance(old, list | tuple) and type(new) in (list, tuple):
            return type(new)([*map(self._keep_objects, old, new), *new[len(old) :]])
        elif type(old) is type(new) and (found := objects.split(new)) and self.is_first(old):
            info, parts = found
            _, ours = objects.split(old) or found
            parts = {key: self.put(ours.get(key), part) for key, part in parts.items()}
            if objects.refill(old, info, parts):
                return old
        return new
