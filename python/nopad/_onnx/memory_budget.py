"""Limits on the memory that an import allocates. docs/limits.md lists them."""

_MAX_CHANNELS = 1 << 15
_BASE_BYTES, _BYTES_PER_INPUT_BYTE = 64 << 20, 32


class MemoryBudget:
    """Counts the bytes of the importer's arrays against a limit proportional to `input_bytes`."""

    def __init__(self, input_bytes: int) -> None:
        self.capacity = _BASE_BYTES + _BYTES_PER_INPUT_BYTE * input_bytes
        self._used_bytes = 0

    def check_capacity(self, byte_count: int, description: str) -> None:
        if self._used_bytes + byte_count > self.capacity:
            limit = f"{self.capacity >> 20} MiB for a file of this size"
            raise ValueError(f"{description} would take the memory use over the limit of {limit}")

    def reserve(self, byte_count: int, description: str) -> None:
        self.check_capacity(byte_count, description)
        self._used_bytes += byte_count

    def release(self, byte_count: int) -> None:
        self._used_bytes -= byte_count


def check_channel_count(count: int) -> None:
    if count > _MAX_CHANNELS:
        raise ValueError(f"the output has {count} channels, over the limit of {_MAX_CHANNELS}")
