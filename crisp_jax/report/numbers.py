"""How numbers are written."""

from crisp_jax.statistics.estimates import Estimate


def format_number(number: float | None, like: Estimate | None = None, counts: bool = True) -> str:
    """A number, with the digits that suit the estimate that it is part of.

    A bare whole number is shown as a count, unless `counts` is off.
    """
    if number is None:
        return "–"
    bare = like is None or (not like.n and like.low is None)
    if counts and bare and float(number).is_integer():
        return f"{int(number):,}".replace("-", "−")
    size = max(abs(x or 0) for x in ((like.value, like.low, like.high) if like else (number,)))
    digits = 3 if size <= 1 else 2 if size < 10 else 1
    return f"{round(number, digits) + 0.0:,.{digits}f}".replace("-", "−")
