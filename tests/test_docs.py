import re
import runpy
from pathlib import Path

import matplotlib
import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (code := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S))
}


@pytest.mark.manual
@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run_and_their_fits_converge(page):
    matplotlib.use("agg")
    scope = {}
    exec("\n".join(EXAMPLES[page]), scope)
    fits = [value for value in scope.values() if isinstance(value, scope["cd"].Fit)]
    assert fits
    assert all(fit.converged for fit in fits)


def test_the_api_reference_is_current():
    written = runpy.run_path(str(ROOT / "docs/write_api.py"))["page"]()
    assert (ROOT / "docs/api.md").read_text("utf-8") == written, "Run python docs/write_api.py"


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            text = (page.parent / name if name else page).read_text("utf-8")
            titles = re.findall(r"^#+ (.*)", text, re.M)
            headings = [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in titles]
            assert not anchor or anchor in headings, (page.name, name, anchor)
