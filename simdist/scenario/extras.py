"""Says how to install an optional dependency that is missing."""

from importlib.util import find_spec

from simdist.scenario.errors import Problem, ScenarioError

_EXTRAS = {
    "torch": ("calibrating needs PyTorch, which is an extra", ["torch"]),
    "notebooks": ("sliders need ipywidgets and anywidget, which are an extra", ["ipywidgets", "anywidget"]),
}


def require(extra: str) -> None:
    need, modules = _EXTRAS[extra]
    if not all(map(find_spec, modules)):
        cause = (
            f"{need}: run pip install '.[{extra}]' in a checkout of simdist, "
            f"or pip install 'simdist[{extra}] @ git+URL' with the repository's URL"
        )
        raise ScenarioError(Problem("", cause))
