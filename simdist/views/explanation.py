"""An explanation for the terminal."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

from simdist.advice import as_mapping, assignments, spelled
from simdist.formatting import count_gpus, format_count, format_duration, format_number, printable, spaced
from simdist.scenario.values import unmistakable
from simdist.studies.explain.diagnosis import Diagnosis
from simdist.studies.explain.difference import Difference
from simdist.studies.explain.explanation import Explanation
from simdist.studies.explain.fixes import Fix
from simdist.studies.explain.parts import Part
from simdist.studies.explain.summary import gain_in_words
from simdist.views.prediction import brief_notes, heading, prediction_notes
from simdist.views.terminal import Figures, Paragraphs, labelled, text, wrapping

_BEFORE_UNIT = re.compile(r"(?<=\d) (?=[kMGT]i?[bB](/s)?$)")
_KINDS = {
    "repair": "mends a measured fault",
    "setting": "is free",
    "hardware": "may cost money",
    "mathematics": "may affect convergence",
}
_LEAST_SHOWN = 0.01  # of a step
_MOST_CHANGES_SHOWN = 8


def explanation_view(explanation: Explanation) -> Paragraphs:
    """What `simdist explain` prints: the summary, and then the evidence for it."""
    prediction, (answer, *rest) = explanation.prediction, explanation.summary
    fits = not prediction.is_too_large  # or else its speed is beside the point
    return [
        Group(heading(prediction), text(answer, "bold"), *map(text, rest)),
        _difference(explanation.difference) if explanation.difference else None,
        _parts(explanation) if fits else None,
        _references(explanation) if fits and explanation.references else None,
        *(table for one in explanation.diagnoses if one.candidates for table in _diagnosis(one)),
        *fixes_view(explanation),
        _needs(explanation) if explanation.needs else None,
        brief_notes(prediction_notes(prediction)),
    ]


def as_options(changes: Mapping[str, Any]) -> str:
    """Changes to a scenario as `--set` options, quoted for a shell."""
    clear = {key: unmistakable(key, value) for key, value in changes.items()}
    # Without spaces, so that no option is wrapped in the middle.
    return shlex.join(f"--set={_BEFORE_UNIT.sub('', one)}" for one in assignments(clear))


def helpful_and_idle(explanation: Explanation) -> tuple[list[Fix], str]:
    """The fixes that are worth a row, and the others in words. Any way to make a job fit is worth one."""
    shown = [fix for fix in explanation.fixes if fix.helps or explanation.prediction.is_too_large]
    idle = (fix for fix in explanation.fixes if fix not in shown)
    return shown, "; ".join(f"{fix.action} ({gain_in_words(fix.gain)})" for fix in idle)


def with_the_rest(parts: Sequence[Part], step_s: float) -> list[Part]:
    """The large parts of a step, and the small ones as one, so that what is shown still adds up."""
    large = [part for part in parts if abs(part.seconds) >= _LEAST_SHOWN * step_s]
    rest_s = sum(part.seconds for part in parts if part not in large)
    return large + [Part("", "the rest", rest_s)] * (abs(rest_s) > _LEAST_SHOWN * step_s / 10)


def _parts(explanation: Explanation) -> Table:
    step_s = explanation.prediction.step_s
    rows = [
        (
            spaced(part.cause),
            part.resource,
            format_duration(part.seconds),
            f"{part.seconds / step_s:.0%}",
            "" if part.busy is None else f"{part.busy:.0%}",
        )
        for part in with_the_rest(explanation.parts, step_s)
    ]
    return wrapping(["where the step goes", "spent on", "time", "share", "busy"], rows, "lwrrr")


def _difference(difference: Difference) -> Group:
    def signed(seconds: float) -> str:
        return f"{'+' if seconds >= 0 else '−'}{format_duration(abs(seconds))}"

    before, after = difference.before, difference.after
    rows = [("before", f"on {count_gpus(before.gpus)}", format_duration(difference.before_s))]
    if difference.resizing_s:
        rows.append(("ideal", f"going to {count_gpus(after.gpus)}", signed(difference.resizing_s)))
    for part in with_the_rest(difference.parts, after.step_s):
        rows.append((spaced(part.cause), part.resource, signed(part.seconds)))
    rows.append(("after", f"on {count_gpus(after.gpus)}", format_duration(after.step_s)))
    changed = [f"{key}: {_shown(old)} to {_shown(new)}" for key, (old, new) in difference.changed.items()]
    more = f"; and {len(changed) - _MOST_CHANGES_SHOWN} more" * (len(changed) > _MOST_CHANGES_SHOWN)
    return Group(
        wrapping(
            ["difference", f"for {format_count(after.samples_per_s * after.step_s)} samples", "time"],
            rows,
            "lwr",
        ),
        labelled([("changed", "; ".join(changed[:_MOST_CHANGES_SHOWN]) + more or "nothing")]),
    )


def _shown(value: object) -> str:
    return "unset" if value is None else json.dumps(value).strip('"')


def _references(explanation: Explanation) -> Figures:
    each_alone = explanation.references[0].samples_per_s
    rows = [
        (
            one.name + " (out of memory)" * (one.fits is False),
            f"{one.gpus:,}",
            format_duration(one.step_s),
            format_number(one.samples_per_s),
            f"{one.samples_per_s / one.gpus / each_alone:.0%}",
        )
        for one in explanation.references
    ]
    return Figures(["", "GPUs", "step", "samples/s", "scaling efficiency"], rows, labels=1)


def _diagnosis(diagnosis: Diagnosis) -> Iterator[Table]:
    open_ = [one for one in diagnosis.candidates if one.likelihood in ("likely", "possible")]
    rows = [(one.likelihood, f"{one.name}: {one.claim}", one.check) for one in open_ or diagnosis.candidates]
    if open_ and (rest := [one.name for one in diagnosis.candidates if one not in open_]):
        rows.append(("unlikely", ", ".join(rest), ""))
    yield wrapping(["suspect", f"why baseline {diagnosis.baseline} is slow", "check with"], rows, "lww")
    if diagnosis.experiments:
        names = diagnosis.experiments[0].samples_per_s
        outcomes = [
            (name, *(format_number(one.samples_per_s[name]) for one in diagnosis.experiments))
            for name in names
        ]
        headers = ["samples/s, if the fault is in", *(one.action for one in diagnosis.experiments)]
        yield wrapping(headers, outcomes, "w" + "n" * len(diagnosis.experiments))


def fixes_view(explanation: Explanation) -> Paragraphs:
    """Each fix alone, with its options, and then those that add to each other."""
    unit = "tokens/s" if explanation.prediction.tokens_per_s else "samples/s"
    shown, idle = helpful_and_idle(explanation)
    rows = [(*_outcome(fix), fix.kind, _with_options(fix.action, fix.changes or {})) for fix in shown]
    return [
        Group(wrapping(["speed", unit, "kind", "each fix alone"], rows, "rrlw"), _key(shown))
        if rows
        else None,
        labelled([("no help alone", idle)]) if idle else None,
        _stack(explanation.in_turn, [unit, "free fixes together, each added to those above"]),
        _stack(explanation.after_hardware, [unit, "the best hardware, and the free fixes that then help"]),
    ]


def _key(fixes: Sequence[Fix]) -> Text:
    kinds = ", ".join(
        f"{kind} {what}" for kind, what in _KINDS.items() if any(one.kind == kind for one in fixes)
    )
    how = spelled(
        "add its options to your command, and drop any --gpus", "pass its mapping to simdist.override"
    )
    return text(f"Kinds: {kinds}. To try a fix, {how}.", "dim")


def _stack(fixes: Sequence[Fix], headers: list[str]) -> Table | None:
    rows = [
        (*_outcome(fix), _with_options(fix.action, (fix is fixes[-1] and fix.changes) or {})) for fix in fixes
    ]
    return wrapping(["speed", *headers], rows, "rrw") if rows else None


def _outcome(fix: Fix) -> tuple[str, str]:
    return gain_in_words(fix.gain), format_number(fix.prediction.tokens_per_s or fix.prediction.samples_per_s)


def _with_options(action: str, changes: Mapping[str, Any]) -> Text:
    written = spelled(as_options(changes), as_mapping(changes))
    return text(action).append(f"\n{printable(written)}" if changes else "", style="dim")


def _needs(explanation: Explanation) -> Table:
    rows = [(need.subject, need.answer) for need in explanation.needs]
    now = f"for {explanation.target_efficiency:.0%} efficiency (now {explanation.efficiency:.0%})"
    return wrapping([now, "the least"], rows, "ww")
