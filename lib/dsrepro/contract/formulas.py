"""One update of Adam or SGD, written out so that any part can be varied. It takes arrays or tensors."""

from typing import Any

from dsrepro.contract.witness import Group


def settings_of(group: Group) -> dict[str, Any]:
    """A parameter group's settings, with the parts that only a faulty one would change."""
    settings = dict(group["settings"])
    if "betas" in settings:
        settings["beta1"], settings["beta2"] = settings.pop("betas")
    unvaried = {"lr_factor": 1.0, "gradient_factor": 1.0, "count_offset": 0, "count_factor": 1, "repeats": 1}
    return settings | unvaried | {"corrected": True, "kept": True}


def update(settings: dict[str, Any], lr: float, state: dict[str, Any], gradient: Any, count: int) -> dict:
    """`state` holds `weight` and the moments. `count` is this update's number, from 1."""
    lr, gradient = lr * settings["lr_factor"], gradient * settings["gradient_factor"]
    count = count * settings["count_factor"] + settings["count_offset"]
    if not settings["kept"]:
        state, count = {"weight": state["weight"]}, 1
    for later in reversed(range(settings["repeats"])):
        weight, decayed = state["weight"], gradient
        if settings["decoupled"]:
            weight = weight * (1 - lr * settings["weight_decay"])
        else:
            decayed = gradient + settings["weight_decay"] * weight
        if "beta1" in settings:
            direction, moments = _adam(settings, state, decayed, count - later)
        else:
            direction, moments = _sgd(settings, state, decayed)
        state = {"weight": weight - lr * direction, **moments}
    return state


def _adam(settings: dict[str, Any], state: dict[str, Any], gradient: Any, count: int) -> tuple[Any, dict]:
    first, second = settings["beta1"], settings["beta2"]
    mean = first * state.get("exp_avg", 0) + (1 - first) * gradient
    square = second * state.get("exp_avg_sq", 0) + (1 - second) * gradient**2
    of_mean, of_square = (1 - beta**count if settings["corrected"] else 1 for beta in (first, second))
    direction = mean / of_mean / ((square / of_square) ** 0.5 + settings["eps"])
    return direction, {"exp_avg": mean, "exp_avg_sq": square}


def _sgd(settings: dict[str, Any], state: dict[str, Any], gradient: Any) -> tuple[Any, dict]:
    if not (momentum := settings["momentum"]):
        return gradient, {}
    buffer = gradient
    if "momentum_buffer" in state:
        buffer = momentum * state["momentum_buffer"] + (1 - settings["dampening"]) * gradient
    return gradient + momentum * buffer if settings["nesterov"] else buffer, {"momentum_buffer": buffer}
