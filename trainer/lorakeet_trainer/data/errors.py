"""These errors say that a row or a file cannot be used. Whoever catches one adds the file's name."""


class BadRow(Exception):
    """One row cannot be used, and `onInvalid: skip` passes over it."""


class BadFile(Exception):
    """The rest of a file cannot be trusted from this line on, so skipping is no remedy."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line
