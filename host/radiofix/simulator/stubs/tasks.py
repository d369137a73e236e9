"""Stub of `_asyncio`, whose task queue would otherwise read the desktop's clock."""

from . import clock

_builtin = __import__("sys").implementation.name == "micropython" and __import__("_asyncio")
Task = getattr(_builtin, "Task", None)


class TaskQueue:
    """The built-in task queue, with virtual time as the default deadline."""

    def __init__(self) -> None:
        queue = _builtin.TaskQueue()
        self.peek, self.pop, self.remove, self._push = queue.peek, queue.pop, queue.remove, queue.push

    def push(self, task: object, due_ms: "int | None" = None) -> None:
        """Schedule `task` at the tick count `due_ms`, or now."""
        self._push(task, clock.ticks_ms() if due_ms is None else due_ms)
