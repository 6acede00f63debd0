"""The sentences that describe a ranking model's results."""

from mf_triton.model.quality import RULES, baseline_key, strongest_baseline
from mf_triton.model.trials import Metrics


def accuracy_in_words(metrics: Metrics) -> str:
    text, n = "no test pairs of known users to score", metrics["top_n"]
    if metrics["test_ndcg"] is not None:
        text = f"test {lists_in_words(metrics, 'test', n)}"
    if metrics["valid_ndcg"] is not None:
        text += (
            f", validation {lists_in_words(metrics, 'valid', n)} at epoch {metrics['kept_epoch']}"
        )
    if "sampled_users" in metrics:
        text += f", for a sample of {metrics['sampled_users']:,} users"
    part = "valid" if metrics["test_ndcg"] is None else "test"
    keys = {"recall": f"{part}_recall", "NDCG": f"{part}_ndcg"}
    worse = [
        x for x, key in keys.items() if (metrics[key] or 0) < (metrics[baseline_key(key)] or 0)
    ]
    if worse:
        text += (
            f". The model loses to recommending the most popular items, in {' and '.join(worse)}"
        )
    return text


def rules_in_words(metrics: Metrics, part: str) -> str:
    """Compare the model with the rules for a log, or return "" if it was not split by time."""
    n, own = metrics["top_n"], "test_later" if "test_later_ndcg" in metrics else part
    keys = {
        name: key
        for rule, name in RULES.items()
        if metrics.get((key := baseline_key(f"{part}_{rule}_")) + "ndcg") is not None
    }
    if not keys:
        return ""

    def figures(key: str) -> str:
        return f"recall@{n} {metrics[key + 'recall']:.4f}, NDCG@{n} {metrics[key + 'ndcg']:.4f}"

    text = "; ".join(f"{name} {figures(key)}" for name, key in keys.items())
    if RULES["favourites"] not in keys:
        text += f"; no {RULES['favourites']}, since the log has no repeats"
    if own != part:
        text = f"counting new users and repeats: the model {figures(own + '_')}; {text}"
    if better := [
        name for name, key in keys.items() if metrics[key + "ndcg"] > metrics[own + "_ndcg"]
    ]:
        text += f". The model loses to {' and to '.join(better)}"
        text += "; try train=next" if own != part else ""
    return text


def reach_in_words(metrics: Metrics, part: str) -> str:
    """Say how much of the catalogue the lists reach, and how popular their items are."""
    if metrics[f"{part}_coverage"] is None:
        return ""
    keys = {"most popular": baseline_key(f"{part}_")}
    keys |= {name: baseline_key(f"{part}_{rule}_") for rule, name in RULES.items()}
    others = "; ".join(
        f"{name}: {metrics[key + 'coverage']:.1%}, {metrics[key + 'mean_popularity']:,.0f}"
        for name, key in keys.items()
        if metrics.get(key + "coverage") is not None
    )
    return (
        f"coverage {metrics[f'{part}_coverage']:.1%} of the items, mean popularity "
        f"{metrics[f'{part}_mean_popularity']:,.0f} users ({others})"
    )


def lists_in_words(metrics: Metrics, part: str, n: int) -> str:
    """Format a held-out part's recall and NDCG at n, with those of its strongest baseline."""
    text = f"recall@{n} {metrics[f'{part}_recall']:.4f}, NDCG@{n} {metrics[f'{part}_ndcg']:.4f}"
    if baseline := strongest_baseline(metrics, part):
        name, start = baseline
        text += f" ({name}: {metrics[start + 'recall']:.4f}, {metrics[start + 'ndcg']:.4f})"
    return text
