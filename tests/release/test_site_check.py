"""The check that `make docs` ends with finds each kind of fault."""

import pytest

pytest.importorskip("bs4")
pytest.importorskip("gpytorch")
from scripts.check_site import faults

SOUND = """<h2 id="here">A</h2> <a href="#here">a</a> <a href="https://example.org">b</a>
<math><annotation>\\alpha</annotation></math> <code>$x$</code> <p class="cell-output">1.0</p>"""


@pytest.mark.parametrize(
    ("html", "fault"),
    [
        ("", None),
        ('<a href="other.html">a</a>', "broken link"),
        ('<img src="figure.png">', "broken link"),
        ('<a href="page.html#there">a</a>', "broken anchor"),
        ('<script src="https://example.org/a.js"></script>', "remote asset"),
        ("<style>@import url('//example.org/font');</style>", "remote asset"),
        ("<p>$x^2$</p>", "raw TeX"),
        ("<p>\\frac12</p>", "raw TeX"),
        ('<div class="cell-output"><pre>UserWarning: oh</pre></div>', "in an output"),
        ('<div class="cell-output">Traceback (most recent call last)</div>', "in an output"),
    ],
)
def test_a_fault_is_found(html, fault, tmp_path):
    (tmp_path / "page.html").write_text(SOUND + html)
    found = list(faults(tmp_path))
    own = [line for line in found if line.startswith("page.html")]
    assert len(own) == bool(fault) and all(fault in line for line in own)
    assert "docs/api.html: no entry for structops.transforms.dct" in found
