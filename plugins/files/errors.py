"""What goes wrong with a model's files."""

import crosstie as ct


class ModelFileError(ct.Error):
    """A model is missing, damaged or of a kind that cannot be read. The message names the file."""


class HeaderCutShort(ModelFileError):
    """The bytes end before the header does."""


class PromptError(ct.Error):
    """A text or a conversation cannot be turned into tokens."""


class PromptTooLong(PromptError):
    """A text is so far past the limit that it was not read to its end."""
