"""Rewrites the tables between `<!-- NAME -->` marks in the docs, and the charts, from results."""

import json
from collections.abc import Callable

from benchmarks.common import RESULTS, Result
from benchmarks.document import accuracy, cpu, embedding, gpu, lists, scale
from benchmarks.document.markdown import DOCS

SECTIONS: list[Callable[[Result], str]] = [
    cpu.cpu,
    cpu.costs,
    accuracy.ranking,
    accuracy.precision,
    gpu.gpu,
    gpu.kernels,
    cpu.waiting,
    cpu.overheads,
    cpu.gpu_overheads,
    lists.serving,
    lists.index,
    lists.click,
    accuracy.rules,
    accuracy.next_picks,
    embedding.embedding,
    embedding.gpu_embedding,
    embedding.embedding_accuracy,
    lists.nightly,
    lists.recommend,
    scale.distributed,
    scale.workers,
    scale.streaming,
    scale.streamed_accuracy,
]


def main() -> None:
    for section in SECTIONS:
        if (path := RESULTS / f"{section.__name__}.json").exists():
            mark, text = f"<!-- {section.__name__} -->", section(json.loads(path.read_text()))
            for page in DOCS.glob("*.md"):
                if len(parts := page.read_text(encoding="utf-8").split(mark)) == 3:
                    page.write_text(
                        mark.join([parts[0], f"\n{text}\n", parts[2]]), encoding="utf-8"
                    )


if __name__ == "__main__":
    main()
