import ast
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import Board, digits, python

import fastai_tbx.all
from fastai_tbx import Probe

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "fastai_tbx"


def layers():
    "The place of each module and folder in the table of docs/architecture.md, from the top."
    table = (ROOT / "docs/architecture.md").read_text().partition("## Layers")[2].partition("\n## ")[0]
    rows = [re.findall(r"`([\w/]+)`", line.split("|")[1]) for line in table.splitlines() if line.startswith("|")]
    return {name.rstrip("/"): place for place, names in enumerate(rows) for name in names}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("fastai_tbx")):
            base = path.relative_to(PACKAGE).parts[: -node.level] if node.level else ()
            parts = [*base, *(node.module or "").removeprefix("fastai_tbx").split(".")]
            yield from ([part for part in (*parts, alias.name) if part] for alias in node.names)


def test_imports_point_down_and_probes_do_not_import_each_other():
    places = layers()
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py", PACKAGE / "_modidx.py"}:
        own = path.relative_to(PACKAGE).with_suffix("").parts[0]
        for target in imports(path):
            assert places[target[0]] >= places[own], (path, target)
            assert not (own == target[0] == "probes") or target[1].startswith("_"), (path, target)


def test_the_manual_names_each_member_of_a_probe_or_its_fit_that_the_built_in_ones_use():
    manual = (ROOT / "docs/architecture.md").read_text().partition("## Adding a probe")[2].partition("\n## ")[0]
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", manual))))
    private = {name for kind in Probe.__mro__ for name in vars(kind) if re.fullmatch(r"_[a-z_]*[a-z]", name)}
    for path in (PACKAGE / "probes").rglob("*.py"):
        nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)]
        used = {
            node.attr for node in nodes if node.attr in private or ast.unparse(node.value) in ("fit", "self.this_fit")
        }
        assert used <= named, path


def test_the_manuals_probe_and_check_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"learn": digits()}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.S):
        exec(example, scope)
    assert "The model is only" in Path("unsure.html").read_text() and Board("runs/sure").steps("firing") == [1, 3, 4]


@pytest.mark.parametrize("name", fastai_tbx.__all__)
def test_help_explains_every_argument_of_a_public_class(name):
    public = getattr(fastai_tbx, name)
    arguments = inspect.signature(public.__init__).parameters if isinstance(public, type) else {}
    named = [
        a
        for a, p in arguments.items()
        if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL) and a != "self" and a[0] != "_"
    ]
    assert public.__doc__ and all(f" {a}: " in public.__doc__ for a in named if name != "DistributedTestDL")


def test_the_lazy_names_are_those_of_all():
    assert sorted(fastai_tbx.all.__all__) == fastai_tbx.__all__
    assert all(getattr(fastai_tbx, name).__name__ == name for name in fastai_tbx.__all__)
    with pytest.raises(AttributeError, match="nothing"):
        _ = fastai_tbx.nothing


def test_the_readmes_example(tmp_path):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    done = python(
        f"from zoo import ZOO\nlearn = ZOO['vision_cls']('.')\n{example}",
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT / "tests")},
    )
    assert done.returncode == 0 and "failed" not in done.stderr, done.stderr
    assert Board(tmp_path / "runs/pets").steps("valid_loss") == [4, 8, 12]


@pytest.mark.slow
def test_a_wheel_built_from_the_sdist_runs_the_demo_outside_the_checkout(tmp_path):
    def run(*args, **kwargs):
        done = subprocess.run([sys.executable, *args], cwd=tmp_path, capture_output=True, text=True, **kwargs)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run("-m", "build", "--no-isolation", "--outdir", "dist", ROOT)
    run("-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", *tmp_path.glob("dist/*.whl"))
    assert (tmp_path / "site/fastai_tbx/py.typed").exists()
    installed = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    assert str(tmp_path) in run("-c", "import fastai_tbx; print(fastai_tbx.__file__)", env=installed)
    assert run("site/bin/fastai-tbx", "demo", env=installed).endswith("/report.html\n")
    assert len(Board(*(tmp_path / "runs").iterdir()).steps("accuracy")) == 4
