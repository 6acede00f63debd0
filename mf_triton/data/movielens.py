"""Finding or downloading the MovieLens data sets."""

import sys
from dataclasses import dataclass
from pathlib import Path

from mf_triton.data.sources import Source
from mf_triton.errors import UserError

HOST = "https://files.grouplens.org/datasets/movielens"


@dataclass(frozen=True)
class Edition:
    """A MovieLens release: its zip's name, the ratings' path in the zip, and the zip's checksum."""

    archive: str
    member: str
    sha256: str


EDITIONS = {
    "ml100k": Edition(
        "ml-100k.zip",
        "ml-100k/u.data",
        "50d2a982c66986937beb9ffb3aa76efe955bf3d5c6b761f4e3a7cd717c6a3229",
    ),
    "ml1m": Edition(
        "ml-1m.zip",
        "ml-1m/ratings.dat",
        "a6898adb50b9ca05aa231689da44c217cb524e7ebd39d264c56e2832f2c54e20",
    ),
    "ml10m": Edition(
        "ml-10m.zip",
        "ml-10M100K/ratings.dat",
        "813c411ccb6122564edfe752e7f80c4dcc5aa25fa94c93622f6877a7ba252862",
    ),
    "ml25m": Edition(
        "ml-25m.zip",
        "ml-25m/ratings.csv",
        "8b21cfb7eb1706b4ec0aac894368d90acf26ebdfb6aced3ebd4ad5bd1eb9c6aa",
    ),
}


def obtain(name: str, data_dir: Path) -> Source:
    """Return an edition's ratings file, from its unpacked folder or its zip in `data_dir`.

    If neither is there, download the zip to `data_dir`.
    """
    edition = EDITIONS[name]
    archive = data_dir / edition.archive
    unpacked = archive.with_suffix("")
    for path in (
        data_dir / edition.member,
        unpacked / edition.member,
        unpacked / Path(edition.member).name,
    ):
        if path.is_file():
            return Source(path)
    if not archive.is_file():
        _download(edition, data_dir)
    return Source(archive, edition.member)


def _download(edition: Edition, data_dir: Path) -> None:
    import pooch

    url = f"{HOST}/{edition.archive}"
    try:
        pooch.retrieve(
            url,
            f"sha256:{edition.sha256}",
            edition.archive,
            data_dir,
            progressbar=sys.stderr.isatty(),
        )
    except (OSError, ValueError) as error:
        cause, retry = f"it did not complete ({error})", "Try again, or"
        if type(error) is ValueError:
            cause = "its checksum is wrong"
        elif "CERTIFICATE_VERIFY_FAILED" in str(error):
            state = "has expired" if "expired" in str(error) else "is not trusted here"
            cause, retry = f"the server's certificate {state}", "Get the file another way, and"
        raise UserError(
            f"Nothing was kept of the download of {url}, since {cause}. {retry} put "
            f"{edition.archive} or its unpacked folder in {data_dir}."
        ) from error
