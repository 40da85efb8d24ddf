K: dict[str, float] = {}


def knob(name: str, default: float) -> float:
    return K.get(name, default)
