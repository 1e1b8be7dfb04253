"""The exceptions that the package raises."""

_SUMMARY_LENGTH = 400


class InputError(ValueError):
    """A latent, setting, config or file is not what was expected."""


class BackendError(RuntimeError):
    """A back end is unavailable, or could not build or run a decoder."""


class CaptureError(BackendError):
    """The decoder is not a pure function of its latents, or could not be traced."""


class VerificationError(BackendError):
    """A build's frames are too far from the original's."""


class RangeError(VerificationError):
    """A value did not fit the precision, so a wider one is needed."""


def summarize(error: BaseException) -> str:
    """One line for a report or a terminal."""
    text = " ".join(str(error).split())
    if not isinstance(error, InputError | BackendError):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    return text if len(text) <= _SUMMARY_LENGTH else f"{text[:_SUMMARY_LENGTH]}..."
