"""Rounding whole numbers up."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
