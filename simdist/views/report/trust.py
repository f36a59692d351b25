"""How far a report can be trusted, said of its own job."""

from collections.abc import Iterator

from simdist.analysis.reporting.headline import as_fast
from simdist.analysis.reporting.report import Study
from simdist.scenario.words import uncapitalised


def certainty(study: Study) -> str:
    """For the first screen."""
    ranges = (
        "The ranges are a judgement, since no published run is like this one."
        if study.untried
        else "The ranges are drawn to hold eight real runs in ten."
    )
    return f"These are predictions. {ranges} {_basis(study)}"


def trust(study: Study, is_planned: bool) -> Iterator[str]:
    own = study.explanation.prediction
    fast, slow = (as_fast(own.step_s / step_s - 1) for step_s in (own.step_s_low, own.step_s_high))
    yield (
        f"Expect a real run to be between {fast} and {slow}. That range is drawn to hold eight runs in ten, "
        "so one in ten is slower still."
    )
    yield (
        "The ranges come from how far simdist misses on published runs. "
        "The command “simdist validate” repeats that comparison, and prints the errors."
    )
    if study.untried:
        yield f"None of those runs has {' or '.join(study.untried)}, so the range was widened, by a guess."
    if is_planned:
        yield "The best of many predictions is likelier to be too hopeful than too gloomy."
    left_out = "a wrong assumption above, or for faulty hardware"
    if own.run:
        left_out = (
            "a wrong assumption or price, faulty hardware, bad luck with failures, "
            "or time spent on start-up, evaluation and waiting for machines"
        )
    yield f"The ranges do not allow for {left_out}."
    yield "simdist predicts speed and memory. It does not say whether the model will learn well."
    yield (
        "Before a large order, time a short trial on the same kind of machine, on two of them if the job "
        "needs several. Added to the scenario as a baseline, it corrects these figures."
    )


def _basis(study: Study) -> str:
    def listed(origin: str) -> str:
        return "; ".join(uncapitalised(one.subject) for one in study.speeds if one.origin == origin)

    found = {"Measured": listed("measured"), "Inferred from timings": listed("derived")}
    sentences = [f"{lead}: {subjects}." for lead, subjects in found.items() if subjects]
    if study.explanation.prediction.breakdown_s["unexplained"]:
        sentences.append("They include time that a timed run took, and that nothing explains.")
    return " ".join(sentences) or "No timing of this hardware went into them."
