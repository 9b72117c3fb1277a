"""How a call to the index can fail."""


class IndexStoreError(Exception):
    """The base of the errors below. Its message is fit to show a user."""


class IndexUnreachableError(IndexStoreError):
    """Redis gave no answer or an error. A write may or may not have been applied."""


class IndexFullError(IndexStoreError):
    """Redis is out of memory and did not apply this try of a store."""


class HistoryLostError(IndexStoreError):
    """The index no longer has all that was written under this worker id, so the id is finished."""


class JoinRefusedError(IndexStoreError):
    """A live member of the cluster serves another model or tokenizer."""
