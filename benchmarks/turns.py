"""Lets a rank take turns with the same rank of another run, so that the machine's drift slows both alike."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class Turns:
    """A rank takes a turn for each byte that it finds in its pipe."""

    def __init__(self) -> None:
        self._rank = os.environ["RANK"]
        self._own_pipe = os.open(f"{os.environ['OWN']}.turn{self._rank}", os.O_RDWR)
        self._other_pipe = os.open(f"{os.environ['OTHER']}.turn{self._rank}", os.O_RDWR)
        self._started = 0.0
        self._seconds: dict[str, list[float]] = defaultdict(list)

    def wait(self) -> None:
        os.read(self._own_pipe, 1)
        self._started = time.perf_counter()

    def hand_over(self, name: str) -> None:
        self._seconds[name].append(time.perf_counter() - self._started)
        os.write(self._other_pipe, b".")

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        self.wait()
        yield
        self.hand_over(name)

    def leave(self, **facts: Any) -> None:
        path = Path(f"{os.environ['OWN']}.facts{self._rank}")
        path.write_text(json.dumps(facts | {"seconds": self._seconds}))
