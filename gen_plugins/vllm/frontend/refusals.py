"""Our errors, in the form in which vLLM's server answers them with a 400."""

from collections.abc import Iterator
from contextlib import contextmanager

from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.vllm.compat import VLLMValidationError
from gen_plugins.vllm.frontend import metrics


class Refusal(VLLMValidationError, InputError):
    """Ours for a caller in Python, and a 400 for vLLM's server."""


class TypeRefusal(Refusal, InputTypeError):
    pass


@contextmanager
def refusals() -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except (InputError, InputTypeError) as error:
        metrics.ERRORS.labels("refused").inc()
        raise (TypeRefusal if isinstance(error, TypeError) else Refusal)(str(error)) from None
