"""The few words of our own that a report's evidence uses."""

TERMS = {
    "rank": "One process of a run. On a GPU machine each has a GPU; on a CPU a process stands in for one.",
    "reference": "Plain PyTorch, doing what the config says in one process.",
    "compared updates": "The reference gets the run's own weights before each step, and takes that one step.",
    "rounding error": "One unit of the precision in use. Up to 8 of them is a match, and 16 or more is not.",
    "shown both ways": "Removing the cause removes the difference. Adding it to the reference produces it.",
    "paired seeds": "Both set-ups start from the same weights and data for each seed.",
}


def terms_in(text: str) -> dict[str, str]:
    words = text.lower()
    return {term: meaning for term, meaning in TERMS.items() if f" {term}" in words}
