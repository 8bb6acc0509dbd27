"""Parses numbers and booleans, which tools write with or without quotes."""


def parse_number(value: object) -> float | None:
    if not isinstance(value, str | int | float):
        return None
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    return number if abs(number) < 1e30 else None


def parse_numbers(values: object) -> list[float] | None:
    if not isinstance(values, list | tuple):
        return None
    numbers = [number for number in map(parse_number, values) if number is not None]
    return numbers if len(numbers) == len(values) else None


def parse_bool(flag: object) -> bool:
    return str(flag).strip().lower() in ("1", "1.0", "true")
