"""Merge the statistics of a sharded tensor's parts into those of the whole."""

from __future__ import annotations

import numpy as np
import pandas as pd

from stepscope.format import histogram

ALL_WORKERS = "all"

_TENSOR = ["attempt", "mode", "step", "model", "kind", "name", "call", "shards"]


def merge_shards(stats: pd.DataFrame) -> pd.DataFrame:
    """One row for a tensor whose shards were all sampled at a step. Other shards keep their own rows."""
    sharded = stats[stats["shards"] > 1]
    if not len(sharded):
        return stats
    complete = sharded[sharded.groupby(_TENSOR)["shard"].transform("nunique") == sharded["shards"]]
    parts = complete.drop_duplicates([*_TENSOR, "shard"])
    if not len(parts):
        return stats
    group = parts.groupby(_TENSOR, sort=False).ngroup().to_numpy()
    finite = parts["elements"] - parts["nan"] - parts["pos_inf"] - parts["neg_inf"]
    whole = parts.drop_duplicates(_TENSOR).copy()
    for column in ("elements", "nan", "pos_inf", "neg_inf"):
        whole[column] = parts[column].groupby(group).sum().to_numpy()
    for column, how in (("min", "min"), ("max", "max"), ("exact", "all")):
        whole[column] = parts[column].groupby(group).agg(how).to_numpy()
    for column in ("mean", "zero_share"):
        weights = finite.where(parts[column].notna(), 0)
        shares = weights / weights.groupby(group).transform("sum")
        whole[column] = (parts[column] * shares).groupby(group).sum(min_count=1).to_numpy()
    norms = np.zeros(len(whole))
    np.hypot.at(norms, group, parts["norm"].fillna(0).to_numpy())
    whole["norm"] = np.where(whole["min"].notna(), norms, np.nan)
    counts = np.zeros((len(whole), histogram.BINS), np.int64)
    np.add.at(counts, group, np.stack(parts["histogram"].tolist()))
    whole = whole.assign(worker=ALL_WORKERS, shard=0, shards=1, histogram=pd.Series(list(counts), whole.index))
    return pd.concat([stats.drop(complete.index), whole]).sort_index().reset_index(drop=True)
