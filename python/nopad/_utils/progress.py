import sys
import time
from typing import Self

from tqdm import tqdm

from nopad._utils.signals import raise_if_signaled

LOG_INTERVAL_SECONDS = 20


class Progress:
    """A tqdm bar on a terminal. Without a terminal, logs periodic lines if `title` is set."""

    def __init__(self, total: int, title: str | None = None, enabled: bool = True) -> None:
        self._bar = tqdm(
            total=total, desc=title, unit="image", disable=None if enabled else True, leave=False
        )
        self._total, self._done, self._last_log_time = total, 0, time.monotonic()
        self._title = title if enabled and self._bar.disable else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def update(self, count: int = 1, postfix: str = "") -> None:
        raise_if_signaled()
        self._done += count
        self._bar.set_postfix_str(postfix, refresh=False)
        self._bar.update(count)
        if self._title and time.monotonic() - self._last_log_time >= LOG_INTERVAL_SECONDS:
            self._last_log_time = time.monotonic()
            line = f"{self._title}: {self._done} of {self._total} images"
            print(", ".join(filter(None, (line, postfix))), file=sys.stderr, flush=True)
