"""The names of a report's files, which must not take the place of any of the user's own."""

import re
from pathlib import Path

from mf_triton.errors import UserError

PAGE, TITLE = "report.html", "<title>mf_triton report</title>"
TABLES = ("results.csv", "summary.csv", "summary.tex")
FIGURES = re.compile(r"((rmse|ndcg)(-[a-z-]+)?|(training|whole)-time|groups-\d+)\.(svg|pdf)")


def earlier_report(page: Path, folder: Path) -> list[Path]:
    """The files of the report whose page this is, if it is one. The page holds each figure."""
    text = page.read_bytes() if page.is_file() else b""
    if TITLE.encode() not in text:
        return []
    drawn = [x for x in folder.glob("*.svg") if FIGURES.fullmatch(x.name)]
    drawn = [x for x in drawn if x.stat().st_size and x.read_bytes() in text]
    files = [*drawn, *(x.with_suffix(".pdf") for x in drawn), *(folder / x for x in TABLES), page]
    return [file for file in files if file.is_file()]


def refuse_other_files(folder: Path, page: Path | None = None) -> None:
    """Check that a report would replace only an earlier one. The user may have named its page."""
    ours = earlier_report(page or folder / PAGE, folder)
    figures = [x.name for x in folder.glob("*") if FIGURES.fullmatch(x.name)]
    for name in [*[PAGE] * (page is None), *TABLES, *figures]:
        if (path := folder / name).exists() and path not in ours:
            raise UserError(
                f"{path} is not from a report, and a report would replace it. Move it, or choose "
                "another place."
            )
