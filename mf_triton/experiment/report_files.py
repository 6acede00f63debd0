"""The names of a report's files, which must not take the place of any of the user's own."""

from pathlib import Path

from mf_triton.errors import UserError

PAGE, TITLE = "report.html", "<title>mf_triton report</title>"
TABLES = ("results.csv", "summary.csv", "summary.tex")


def refuse_other_files(folder: Path) -> None:
    """A folder's page and tables may be replaced only if the page is that of an earlier report."""
    page = folder / PAGE
    if page.is_file() and TITLE.encode() in page.read_bytes():
        return
    for path in (folder / name for name in (PAGE, *TABLES)):
        if path.exists():
            raise UserError(
                f"{path} is not from a report, and a report would replace it. Move it, or choose "
                "another place."
            )
