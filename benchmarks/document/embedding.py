"""The sections on `nn.Embedding`."""

from statistics import mean, median

from benchmarks.common import Result, spread
from benchmarks.document.markdown import megabytes, ranged, ratios, setting, table

CONTENDERS = {
    "torch": "`torch.nn.Embedding(sparse=True)` and `Adagrad`",
    "int8": "`nn.Embedding` in int8, and `RowAdagrad`",
    "fp16": "The same in fp16",
    "fbgemm": "FBGEMM in fp16, with row-wise Adagrad",
}


def embedding(results: Result) -> str:
    def each(contender: str, key: str) -> list[float]:
        return [own[contender][key] for own in results["rounds"]]

    rows = (
        [
            title,
            ranged(spread([1e3 * seconds for seconds in each(name, "seconds")])),
            ratios(each(name, "seconds"), each("torch", "seconds")),
            megabytes([median(each(name, "peak_bytes"))]),
            ratios(each(name, "peak_bytes"), each("torch", "peak_bytes")),
        ]
        for name, title in CONTENDERS.items()
        if name in results["rounds"][0]
    )
    header = ["", "milliseconds a step", "share of PyTorch's", "peak MB", "share of PyTorch's"]
    return f"{table(header, rows)}\n\n{setting(results)}"


def gpu_embedding(results: Result) -> str:
    return f"{embedding(results)} {results['device']}."


def embedding_accuracy(results: Result) -> str:
    def cell(found: Result, name: str) -> str:
        own, full = (mean(x["rmse"] for x in found[key]) for key in (name, "torch"))
        share = found[name][0]["bytes"] / found["torch"][0]["bytes"]
        return f"{own:.4f} ({own / full - 1:+.2%}); {share:.2f}"

    titles = {"torch": "`torch.nn.Embedding`", "int8": "int8", "int8, counts": "int8, given counts"}
    sets = results["sets"]
    rows = ([title, *(cell(x, name) for x in sets.values())] for name, title in titles.items())
    return f"{table(['test RMSE; share of the bytes', *sets], rows)}\n\n{setting(results)}"
