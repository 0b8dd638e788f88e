"""What a type checker makes of a user's program, and the names of the package's classes."""

import ast
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import pymc_lgs as lgs

PACKAGE = Path(lgs.__file__).parent

# `assert_type` fails on `Any`, and so does an `ignore` that turns out to have nothing to hide.
PROGRAM = """
from typing import assert_type

import numpy as np
import pymc as pm
import xarray as xr

import pymc_lgs as lgs

model = pm.Model()
post = lgs.posterior(model)
assert_type(post, lgs.Posterior)
assert_type(post.update({}), lgs.Posterior)
assert_type(post["beta"].mean, xr.DataArray)
assert_type(post.joint().sd, xr.DataArray)
assert_type(post.names, list[str])
assert_type((post.log_evidence, post.log_normalizer, post.method), tuple[float, float, str])
assert_type(lgs.predictive(post)["y"].mean, xr.DataArray)
assert_type(lgs.predict(post), xr.DataTree)
assert_type(lgs.sample(model=model), xr.DataTree)
assert_type(lgs.analyze(model).gaussian, list[str])
assert_type(lgs.evidence(model).log_evidence, float)
assert_type(lgs.loo(model).mcse, float)
assert_type(lgs.validate(model, post), lgs.Validation)
regression = lgs.LinearRegression(np.eye(2), noise_sd=1.0)
assert_type(regression.update([1.0, 2.0]), lgs.LinearRegression)
assert_type(regression.posterior([1.0, 2.0]), lgs.Gaussian)

lgs.sample(draws="many")  # type: ignore
lgs.sample(model="model")  # type: ignore
lgs.compare({"first": post})  # type: ignore
lgs.recover(xr.DataTree(), "model")  # type: ignore
lgs.plot_band("post")  # type: ignore
post.sample(drawz=1)  # type: ignore
lgs.LinearRegression(np.eye(2))  # type: ignore
lgs.posteriour  # type: ignore
"""
TAKE_A_MODEL = "analyze evidence loo marginalize posterior predict predictive prior validate"


@pytest.mark.slow
def test_mypy_sees_every_public_name(tmp_path):
    lines = [f"lgs.{name}('model')  # type: ignore" for name in TAKE_A_MODEL.split()]
    lines += [f"reveal_type(lgs.{name})" for name in lgs.__all__]
    (program := tmp_path / "program.py").write_text(PROGRAM + "\n".join(lines))
    options = (
        "--config-file= --ignore-missing-imports --follow-imports=silent --warn-unused-ignores"
    )
    command = [sys.executable, "-m", "mypy", *options.split(), "--cache-dir", tmp_path, program]
    done = subprocess.run(command, capture_output=True, text=True, cwd=PACKAGE.parent)
    assert done.returncode == 0, done.stdout + done.stderr
    revealed = re.findall(r'Revealed type is "(.*)"', done.stdout)
    assert len(revealed) == len(lgs.__all__)
    assert [found for found in revealed if not re.match(r"(Overload\()?def ", found)] == []
    assert [found for found in revealed if found.startswith("def (*Any")] == []


def test_no_two_classes_share_a_name():
    names = Counter(
        node.name.lstrip("_")
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.ClassDef)
    )
    assert "Posterior" in names
    assert [name for name, count in names.items() if count > 1] == []
