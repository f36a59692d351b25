"""Model hubs: their caches stay in use, their weights are not downloaded, and uploads do nothing."""

import os
from concurrent.futures import Future
from contextlib import suppress
from functools import partial, wraps
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from simdist.errors import ScenarioError, refusal
from simdist_calibration.capture.importing import rebind, when_imported
from simdist_calibration.capture.protection.trackers import Inert

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx")
# Those that read the Hub's answer. For the others, the empty one that every post gets is enough.
_UPLOADS = (
    "create_repo",
    "create_commit",
    "upload_file",
    "upload_folder",
    "upload_large_folder",
    "preupload_lfs_files",
)


def is_weights(name: str) -> bool:
    """Whether a file of this name holds a model's weights."""
    return name.endswith(_WEIGHTS)


def weights_refusal(name: str) -> ScenarioError:
    """For a download of weights."""
    return refusal(name, "a capture downloads no weights: fetch it first, or build the model without them")


def prepare_caches(scratch: Path) -> list[str]:
    """The folders in which Hugging Face's installed libraries keep their downloads; made if missing."""
    variables = os.environ
    variables["HF_MODULES_CACHE"] = str(scratch / "modules")  # imports do not see the overlay
    variables["HF_HUB_DISABLE_XET"] = "1"  # it reads, writes and connects in native code
    variables["HF_HUB_DISABLE_TELEMETRY"] = "1"
    home = variables.get("HF_HOME", f"{variables.get('XDG_CACHE_HOME', '~/.cache')}/huggingface")
    names = {
        "huggingface_hub": variables.get(
            "HF_HUB_CACHE", variables.get("HUGGINGFACE_HUB_CACHE", f"{home}/hub")
        ),
        "datasets": variables.get("HF_DATASETS_CACHE", f"{home}/datasets"),
    }
    caches = []
    for library, name in names.items():
        if find_spec(library):
            with suppress(OSError):  # the overlay then takes the downloads
                folder = Path(os.path.expandvars(name)).expanduser().resolve()
                folder.mkdir(parents=True, exist_ok=True)
                caches.append(str(folder))
    return caches


def hold_back(held_back: set[str]) -> None:
    """Patches each library when it is imported."""
    when_imported("huggingface_hub.file_download", _patch_downloads)
    when_imported("huggingface_hub.hf_api", partial(_patch_uploads, held_back))
    when_imported("datasets", partial(_patch_datasets, held_back))
    when_imported("torch.hub", _patch_torch_hub)


def _patch_downloads(downloads: ModuleType) -> None:
    original = downloads.hf_hub_download

    @wraps(original)
    def hf_hub_download(repo_id: str, filename: str, **options: Any) -> Any:
        if (
            not is_weights(filename)
            or options.get("repo_type") == "dataset"
            or options.get("local_files_only")
        ):
            return original(repo_id, filename, **options)
        try:
            return original(
                repo_id, filename, **options | {"local_files_only": True, "force_download": False}
            )
        except FileNotFoundError:
            raise weights_refusal(f"{repo_id}/{filename}") from None

    rebind([(original, hf_hub_download)])


def _patch_uploads(held_back: set[str], hub: ModuleType) -> None:
    def stand_in(name: str) -> Any:
        def upload(api: Any, *arguments: Any, **options: Any) -> Any:
            held_back.add("uploads to the Hugging Face Hub")
            repo = options.get("repo_id") or arguments[0]
            url = f"{api.endpoint}/{repo if '/' in repo else f'user/{repo}'}"
            if name == "create_repo":
                return hub.RepoUrl(url, endpoint=api.endpoint)
            commit = Inert()
            if not options.get("run_as_future"):
                return commit
            done: Future[Any] = Future()
            done.set_result(commit)
            return done

        return upload

    names = [name for name in _UPLOADS if hasattr(hub.HfApi, name)]
    for name in names:
        setattr(hub.HfApi, name, stand_in(name))
    rebind((getattr(hub, name), getattr(hub.api, name)) for name in names)


def _patch_datasets(held_back: set[str], datasets: ModuleType) -> None:
    def push_to_hub(*_: Any, **__: Any) -> None:
        held_back.add("uploads to the Hugging Face Hub")

    for name in ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict"):
        getattr(datasets, name).push_to_hub = push_to_hub


def _patch_torch_hub(hub: ModuleType) -> None:
    def download_url_to_file(url: str, *_: Any, **__: Any) -> None:
        raise weights_refusal(url)

    rebind([(hub.download_url_to_file, download_url_to_file)])
