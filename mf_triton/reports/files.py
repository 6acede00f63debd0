"""The names of a report's files, and checks that they do not replace the user's own files."""

import re
from pathlib import Path

from mf_triton.errors import UserError

PAGE, TITLE = "report.html", "<title>mf_triton report</title>"
TABLES = ("results.csv", "summary.csv", "summary.tex")
FIGURES = re.compile(
    r"((rmse|ndcg)(-\d+)?(-[a-z][a-z\d-]*)?|(training|whole)-time|groups-\d+)\.(svg|pdf)"
)


def earlier_report(page: Path, folder: Path) -> list[Path]:
    """Return the files of the existing report at `page`, or [] if that is not a report.

    The page embeds every figure, so an SVG in `folder` is the report's only if the page contains
    it, and a PDF only if its SVG is. Each file comes before any that vouches for it.
    """
    text = page.read_bytes() if page.is_file() else b""
    if TITLE.encode() not in text:
        return []
    drawn = [x for x in folder.glob("*.svg") if FIGURES.fullmatch(x.name)]
    drawn = [x for x in drawn if x.stat().st_size and x.read_bytes() in text]
    files = [*(x.with_suffix(".pdf") for x in drawn), *drawn, *(folder / x for x in TABLES), page]
    return [file for file in files if file.is_file()]


def refuse_other_files(folder: Path, page: Path | None = None) -> None:
    """Raise a `UserError` if a report in `folder` would replace files that no report wrote.

    `page` is the page's path if the user chose one, and may then be overwritten.
    """
    ours = earlier_report(page or folder / PAGE, folder)
    figures = [x.name for x in folder.glob("*") if FIGURES.fullmatch(x.name)]
    for name in [*[PAGE] * (page is None), *TABLES, *figures]:
        if (path := folder / name).exists() and path not in ours:
            raise UserError(
                f"{path} is not from a report, and a report would replace it. Move it, or choose "
                "another place."
            )
