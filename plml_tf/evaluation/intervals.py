"""95% confidence intervals of proportions."""

from scipy import stats


def compute_wilson_interval(num_correct: int, total: int) -> tuple[float, float]:
    """Returns the Wilson interval in percent. Unlike the t interval, it has a width at 100%."""
    low, high = stats.binomtest(num_correct, total).proportion_ci(method="wilson")
    return 100 * float(low), 100 * float(high)
