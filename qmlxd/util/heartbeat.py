"""The count of steps by which a watchdog tells a slow thread from a stuck one."""


class WorkerHeartbeat:
    """Counts the worker's steps. The worker's thread writes it, and the watchdog reads it without a lock."""

    def __init__(self) -> None:
        self.busy = False
        self.beats = 0

    def beat(self) -> None:
        self.beats += 1
