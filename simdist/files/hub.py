"""Small files of a model on the Hugging Face Hub, through huggingface_hub and its cache."""

import re
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from typing import TypeVar

T = TypeVar("T")

_ID = re.compile(
    r"(?!.*(--|\.\.|\.git$))\w[\w.-]{0,95}\b/\w[\w.-]{0,95}\b", re.ASCII
)  # as the Hub validates it
_ANSWER_WITHIN_S = 4.0
_DOWNLOAD_S_PER_MB = 10.0
_ASK_AGAIN_AFTER_S = 10.0  # a scenario's model is looked up for each of its variants, and each would wait
_UNREACHABLE = "the Hugging Face Hub cannot be reached"

_silent_until: dict[str, float] = {}  # by the Hub's address


class HubError(Exception):
    """The Hub does not give a model's files. The message says why, as a clause."""


def is_hub_id(name: str) -> bool:
    """Whether the name has the form `owner/model`."""
    return bool(_ID.fullmatch(name))


def hub_file(hub_id: str, *names: str) -> Path | None:
    """The first of these files that the model has, if any. Raises `HubError` within seconds.

    What is in the cache is taken without asking the Hub, so only the first process of a study fetches.
    """
    from huggingface_hub import try_to_load_from_cache

    hub_id = _as_cached(hub_id)
    cached = {name: try_to_load_from_cache(hub_id, name) for name in names}
    if path := next((path for path in cached.values() if isinstance(path, str)), None):
        return Path(path)
    try:
        return next(filter(None, (_download(hub_id, name) for name in names)), None)
    except HubError:
        if None in cached.values():
            raise
        return None  # each was absent when the Hub last answered


def _as_cached(hub_id: str) -> str:
    """The Hub ignores an id's case, but its cache does not."""
    from huggingface_hub.constants import HF_HUB_CACHE

    folders = sorted(Path(HF_HUB_CACHE).glob("models--*/snapshots"))
    ids = [folder.parent.name.removeprefix("models--").replace("--", "/") for folder in folders]
    return hub_id if hub_id in ids else next((one for one in ids if one.lower() == hub_id.lower()), hub_id)


def _download(hub_id: str, name: str) -> Path | None:
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

    def size_mb() -> float:
        try:
            return (get_hf_file_metadata(hf_hub_url(hub_id, name)).size or 0) / 1e6
        except errors.EntryNotFoundError:
            return 0  # downloading it makes the cache remember that

    if time.monotonic() < _silent_until.get(constants.ENDPOINT, 0):
        raise HubError(_UNREACHABLE)
    try:
        # A download retries for minutes, so the Hub is first asked a question that does not.
        limit_s = 2 * _ANSWER_WITHIN_S + _DOWNLOAD_S_PER_MB * _within(_ANSWER_WITHIN_S, size_mb)
        return Path(_within(limit_s, lambda: hf_hub_download(hub_id, name)))
    except (TimeoutError, errors.LocalEntryNotFoundError):
        _silent_until[constants.ENDPOINT] = time.monotonic() + _ASK_AGAIN_AFTER_S
        raise HubError(_UNREACHABLE) from None
    except errors.EntryNotFoundError:
        return None
    except Exception as error:  # its HTTP client, and so the kinds of error, change between its versions
        raise HubError(_cause(error)) from None


def _cause(error: Exception) -> str:
    from huggingface_hub import errors

    match error:
        case errors.GatedRepoError():
            return "it is gated (accept its licence on the Hugging Face Hub, then run `hf auth login`)"
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return "the Hugging Face Hub has no such model, or it is private"
        case errors.OfflineModeIsEnabled():
            return "it is not in the cache, and HF_HUB_OFFLINE is set"
        case errors.HfHubHTTPError() if error.response is not None:
            return f"the Hugging Face Hub answers with status {error.response.status_code}"
        case OSError(filename=str()):
            return f"the cache cannot be written ({error.filename}: {error.strerror})"
    return _UNREACHABLE


def _within(limit_s: float, work: Callable[[], T]) -> T:
    """Raises `TimeoutError` after so long. A client's own timeouts leave out name look-ups and retries."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    Thread(target=run, daemon=True).start()  # an executor's thread would hold up the exit
    return result.result(limit_s)
