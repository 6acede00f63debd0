"""The manual's examples run."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import free_port

ROOT = Path(__file__).parents[2]


def blocks_of(page):
    return re.findall(r"```(python|sh)\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def test_the_tutorial_runs():
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path}
    environment.pop("MLFLOW_TRACKING_URI", None)
    Path("ratings.csv").unlink()
    programs = {"python": [sys.executable, "-W", "error::UserWarning"], "sh": ["sh", "-e"]}
    said = ""
    for language, code in blocks_of("docs/tutorial.md"):
        command = [*programs[language], "-c", re.sub("500[12]", str(free_port()), code)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        said += done.stdout
    assert Path("top10.csv").read_text().startswith("user,item,score,rank")
    assert '{"predictions": [{"user": "user7"' in said and '"term": "recent_taste"' in said
    assert re.search('{"user": "kim", [^}]*"known_user": true, "term": null', said)
    assert b"film04" not in Path("shop-2/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    "code",
    [code for _, code in [*blocks_of("docs/kernels.md"), blocks_of("README.md")[0]]],
    ids=len,
)
def test_the_examples_of_the_kernels_hold(code):
    Path("example.py").write_text(code)
    assert {"nn", "ops"} & runpy.run_path("example.py").keys()
