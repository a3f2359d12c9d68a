import io
import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest

from tests.analyses import estimate, fit

NASTY = r"<b>$\frac{_% & $"


@pytest.fixture
def things(sample, kind):
    """Every kind of result, with hostile text as the treatment, a covariate, a level, the outcome and a subgroup."""
    data = sample.rename(
        columns={"a" if kind == "binary" else "dose": f"t{NASTY}", "x1": f"_{NASTY}", "y": f"y{NASTY}"}
    )
    data["region"] = data.region.replace("east", NASTY)
    model = fit(kind, data, f"`_{NASTY}` + region", f"`t{NASTY}`")
    design = model.weight()
    results = [estimate(design, f"y{NASTY}", by=by) for by in (None, "region")]
    return [model, design, model.match(), design.balance(), design.balance(by="region"), *results]


def test_users_text_stays_text(things):
    for thing in things:
        summary = thing.summary()
        assert NASTY in str(summary)
        assert "<b>" not in thing._repr_html_()
        assert "&lt;b&gt;" in thing._repr_html_()
        assert r"$<$b$>$\$\textbackslash{}frac\{\_\% \& \$" in summary.as_latex()
        assert r"\frac" not in summary.as_latex()
    for thing in things[1:]:
        thing.plot().savefig(io.BytesIO(), dpi=20)  # unescaped, the mathematics would fail to parse


def test_plots_draw_on_the_axes_given(sample, kind):
    design = fit(kind, sample).weight()
    for thing in (design, design.balance(), estimate(design)):
        figure, ax = plt.subplots()
        assert thing.plot(ax=ax) is figure
        assert ax.has_data()
        assert plt.get_fignums() == [figure.number]
        plt.close(figure)


def test_the_curve_that_is_drawn_is_the_frames(sample):
    curve = fit("dose", sample).weight().dose_response("event")
    frame, (dashed, solid) = (
        curve.summary_frame(reference=11, scale="ratio"),
        curve.plot(reference=11, scale="ratio").axes[0].lines[:2],
    )
    np.testing.assert_allclose(dashed.get_xydata(), frame.estimate.reset_index())
    np.testing.assert_array_equal(np.isnan(solid.get_ydata()), frame.unreachable >= 0.01)


@pytest.mark.slow
def test_importing_loads_nothing_heavy():
    code = "import sys, gpsvar; assert not {'matplotlib', 'sklearn', 'numba'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
