"""The top-N lists of tensors on the CPU, which the model's own scorer makes."""

import numpy as np
import torch
from torch import Tensor

from mf_triton.model.host import HostScorer
from mf_triton.model.lists import Filters, ItemSets
from mf_triton.ops.tables import Table


def top_k(
    queries: Table, items: Table, biases: Tensor, k: int, offsets: Tensor, excluded: Tensor
) -> tuple[Tensor, Tensor]:
    """Return `ops.top_k`'s result. Query q leaves out `excluded[offsets[q] : offsets[q + 1]]`."""
    asked, offered = (table.matrix(table.pools, table.row_tiers) for table in (queries, items))
    rows = np.arange(len(asked))
    filters = Filters(left_out=[ItemSets.of_rows(offsets.numpy(), excluded.numpy(), rows)])
    lists = HostScorer(offered, biases.numpy()).top(
        asked, rows, k, filters, torch.get_num_threads()
    )
    scores = np.full((len(rows), k), -np.inf, np.float32)
    indices = np.full((len(rows), k), -1, np.int64)
    scores[lists.queries, lists.ranks - 1] = lists.scores
    indices[lists.queries, lists.ranks - 1] = lists.items
    return torch.from_numpy(scores), torch.from_numpy(indices)
