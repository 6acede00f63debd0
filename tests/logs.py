"""Synthetic logs, each with one trait of real ones. They are frames of user, item and time."""

import numpy as np
import pandas as pd

DAY = 86_400
START, END = 1_700_000_000, 1_700_000_000 + 60 * DAY


def frame(users, items, times):
    return pd.DataFrame({"user": users, "item": items, "time": times}).astype(
        {"user": str, "item": str}
    )


def joined(*logs):
    return pd.concat(logs, ignore_index=True)


def changing_hit(seed=0):
    """A fifth of the picks are of "old" for 45 days, and then of "new" for 15."""
    random = np.random.default_rng(seed)
    times = random.integers(START, END, 6000)
    hits = np.where(times < START + 45 * DAY, "old", "new")
    items = np.where(random.random(6000) < 0.2, hits, random.integers(0, 100, 6000).astype(str))
    return frame(random.integers(0, 600, 6000), items, times)


def seasons(seed=0):
    """Each item sells for six days. Those from 76 to 83 sell last."""
    random = np.random.default_rng(seed)
    times = random.integers(START, END, 6000)
    items = (times - START) // (3 * DAY) * 4 + random.integers(0, 8, 6000)
    return frame(random.integers(0, 200, 6000), items, times)


def rows_of_items(users=300, each=20, tail=0.0, seed=0):
    """Each user goes through items in a row. With a tail, the first items are likelier starts."""
    random, chances = np.random.default_rng(seed), np.arange(1, 201) ** -tail
    items = random.choice(200, (users, 1), p=chances / chances.sum()) + np.arange(each)
    times = np.sort(random.integers(START, END, (users, each)))
    return frame(np.arange(users).repeat(each), items.ravel() % 200, times.ravel())


def anonymous_visits(seed=0):
    """Each visitor clicks five items in a row, within two minutes, and never comes back."""
    log = rows_of_items(1000, 5, seed=seed)
    starts = np.random.default_rng(seed).integers(START, END, (1000, 1))
    return log.assign(time=(starts + 30 * np.arange(5)).ravel())


def genres(seed=0):
    """A user picks items that have their remainder by 3."""
    random = np.random.default_rng(seed)
    users = np.arange(300).repeat(8)
    items = random.random((300, 30)).argsort()[:, :8].ravel() * 3 + users % 3
    return frame(users, items, random.integers(START, END, len(users)))


def noise_in_baskets(seed=0):
    """Each user has two baskets of six random items, which are written in ascending order."""
    random = np.random.default_rng(seed)
    items = np.sort(random.random((1200, 200)).argsort()[:, :6])
    days = np.sort(random.random((600, 28)).argsort()[:, :2])
    return frame(np.arange(600).repeat(12), items.ravel(), START + DAY * days.ravel().repeat(6))


def own_favourites(seed=0):
    """Most of a user's picks are among five items of their own."""
    random = np.random.default_rng(seed)
    users, own = random.integers(0, 300, 6000), random.integers(0, 300, (300, 5))
    items = np.where(
        random.random(6000) < 0.7,
        own[users, random.integers(0, 5, 6000)],
        random.integers(0, 300, 6000),
    )
    return frame(users, items, START + 400 * np.arange(6000))
