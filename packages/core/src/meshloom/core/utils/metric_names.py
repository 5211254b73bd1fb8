"""What the name of a metric says about it."""


def is_lower_better(metric: str) -> bool:
    return metric.endswith("loss") or metric == "mae"
