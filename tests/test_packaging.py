import os
import subprocess
import sys

import pytest

from tests.support import ROOT, TOXIC

CHECK = f"""
import guard, guard.integrations.hf, guard.integrations.langchain, guard.label.job
from guard.pages import _PAGES
from guard.train.recipe import Recipe
assert Recipe.read().source and _PAGES.get_template("eval.html")
print(guard.__file__, guard.Guard().check({TOXIC!r}).flagged)
"""


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_a_wheel_built_from_a_git_url_works_outside_the_checkout(tmp_path):
    pip, site = [sys.executable, "-m", "pip", "--quiet"], tmp_path / "site"
    subprocess.run([*pip, "wheel", "--no-deps", f"git+{ROOT.as_uri()}"], cwd=tmp_path, check=True)
    subprocess.run(
        [*pip, "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl")], check=True
    )
    assert {path.name for path in site.iterdir() if "." not in path.name} == {"bin", "guard"}
    environment = os.environ | {"PYTHONPATH": str(site)}
    output = subprocess.check_output(
        [sys.executable, "-c", CHECK], cwd=tmp_path, env=environment, text=True
    )
    assert output.split() == [str(site / "guard" / "__init__.py"), "True"]
