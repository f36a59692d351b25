"""Fitting a phrase into a sentence. Only its first letter changes, so that `GPU` stays as it is."""


def capitalised(words: str) -> str:
    return f"{words[0].upper()}{words[1:]}"


def uncapitalised(words: str) -> str:
    return f"{words[0].lower()}{words[1:]}"
