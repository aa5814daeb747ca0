"""What to quote of a library's error, in a line that says how the run goes on without that library."""


def first_line(error: Exception) -> str:
    """The compiler wraps the error that tells the cause."""
    return str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
