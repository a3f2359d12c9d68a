"""Summaries as text, HTML and LaTeX, in which users' text stays text.

A `Summary` lays out a title, facts, tables and notes. A `ResultSummary` opens with the answer, and prints only the
gravest of its notes.
"""

import html
import textwrap
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.iolib import summary
from statsmodels.iolib.table import SimpleTable

from gpsvar.data.errors import check_option, counted
from gpsvar.data.notes import Note, Severity, as_note
from gpsvar.report.formats import LIMITS, capital, confidence, format_for, interval_format, number, p_equals, p_value
from gpsvar.report.merging import alike, over_subgroups

type Grid = list[list[str]]
ESTIMATES = (*LIMITS, "band_lower", "band_upper")  # columns that share one format
ERRORS = ("std_err", "std err")
INDENT = "\N{NO-BREAK SPACE}" * 3  # HTML and LaTeX would swallow plain spaces
MOST_NOTES = 5
MOST_ANSWERS = 12
LOG_ERROR = ". A ratio's std_err is that of its log"  # for a caption

_LATEX = str.maketrans(
    {
        **{sign: f"\\{sign}" for sign in "&%$#_{}"},
        **{sign: f"${sign}$" for sign in "<>|"},
        **{sign: f"{{{sign}}}" for sign in "[]*"},  # after a line break, LaTeX would read them as its options
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "\n": " ",
        "α": r"$\alpha$",
        "β": r"$\beta$",
        "γ": r"$\gamma$",
        "δ": r"$\delta$",
        "θ": r"$\theta$",
        "λ": r"$\lambda$",
        "μ": r"$\mu$",
        "σ": r"$\sigma$",
        "χ": r"$\chi$",
        "²": "$^2$",
        "₀": "$_0$",
        "·": r"$\cdot$",
        "−": "$-$",
        "√": r"$\surd$",
        "≤": r"$\le$",
        "≥": r"$\ge$",
    }
)


class Summary(summary.Summary):
    """A title, some facts, tables and notes.

    It prints as text and shows as HTML in a notebook. ``as_latex()`` needs the booktabs package.
    """

    def __init__(
        self,
        title: str,
        facts: Mapping[str, Any],
        tables: Mapping[str, pd.DataFrame] | None = None,
        notes: Iterable[str] = (),
    ) -> None:
        super().__init__()
        self.title = title
        self.notes = list(dict.fromkeys(notes))
        self._answer: list[str] = []  # the lines above the facts
        self._printed = self.notes
        self._footer: list[str] = []  # a line on the notes that are not printed
        self._facts = [[f"{label}:", number(value)] for label, value in facts.items() if value is not None]
        self._grids = [(caption, _grid(frame)) for caption, frame in (tables or {}).items()]
        self.tables = [SimpleTable(self._facts, title=title)]
        self.tables += [SimpleTable(grid, title=caption or None) for caption, grid in self._grids]

    def as_text(self) -> str:
        tables = [(caption, _aligned(grid)) for caption, grid in self._grids]
        width = max([78, *(len(lines[0]) for _, lines in tables)])
        indent = max(len(label) for label, _ in self._facts) + 2

        lines = [self.title, "=" * width]
        if self._answer:
            for text in self._answer:
                lines += _wrapped(text, width, "", "  ")
            lines.append("-" * width)
        for label, value in self._facts:
            lines += _wrapped(value, width, label.ljust(indent))
        for caption, (header, *body) in tables:
            lines.append("=" * width)
            if caption:
                lines += _wrapped(caption, width, "")
            lines += [header, "-" * width, *body]
        lines.append("=" * width)
        for note in self._printed:
            lines += _wrapped(note, width, "* ")
        return "\n".join(lines + self._footer)

    def as_html(self) -> str:
        if self._answer:
            answer = "<br>".join(map(html.escape, self._answer))
            parts = [f"<p><strong>{html.escape(self.title)}</strong><br>{answer}</p>"]
            parts.append(_html_table("", self._facts, header=False))
        else:
            parts = [_html_table(self.title, self._facts, header=False)]
        parts += [_html_table(caption, grid, header=True) for caption, grid in self._grids]
        parts += [f"<p>{html.escape(note)}</p>" for note in self._printed + self._footer]
        # The classes keep a notebook from reading dollar signs as mathematics.
        return '<div class="tex2jax_ignore mathjax_ignore">\n' + "\n".join(parts) + "\n</div>"

    def as_latex(self) -> str:
        parts = [text.translate(_LATEX) for text in self._answer]
        parts.append(_latex_table(self.title, self._facts, header=False))
        parts += [_latex_table(caption, grid, header=True) for caption, grid in self._grids]
        parts += [note.translate(_LATEX) for note in self._printed + self._footer]
        return "\n\n".join(parts)

    def __repr__(self) -> str:
        return self.as_text()

    def _repr_latex_(self) -> None:
        """Notebooks get HTML: they cannot typeset a tabular."""


class ResultSummary(Summary):
    """The summary of a result: its answer first, and only the gravest of its notes.

    `notes` has every note, the gravest first, whichever are printed.
    """

    def __init__(
        self,
        title: str,
        answer: Sequence[str],
        facts: Mapping[str, Any],
        tables: Mapping[str, pd.DataFrame],
        notes: Iterable[str],
        shown: str,
    ) -> None:
        check_option("notes", shown, ("gravest", "all"))
        every = sorted(map(as_note, dict.fromkeys(notes)), key=lambda note: note.severity)
        stated, listed = _routine_facts([note for note in every if note.severity is Severity.ROUTINE])
        super().__init__(title, _beside_estimator(facts, stated), tables, every)

        rest = [note for note in every if note not in listed]
        self._answer = list(answer)
        if shown == "all":
            self._printed = list(rest)
        else:
            self._printed, self._footer = _gravest(rest)


class Reported:
    """A short ``repr`` and a notebook view, for anything that has a summary."""

    summary: Callable[..., Summary]

    def _headline(self) -> str:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self._headline()}>"

    def _repr_html_(self) -> str:
        return self.summary().as_html()


class PaperTable(Reported):
    """A table for a paper. It prints whole, and leaves as HTML or LaTeX."""

    def as_html(self) -> str:
        """The table and its notes as HTML, which a word processor opens."""
        return self.summary().as_html()

    def as_latex(self) -> str:
        """The table and its notes as LaTeX. It needs the booktabs package."""
        return self.summary().as_latex()

    def __repr__(self) -> str:
        return self.summary().as_text()


def answers(
    rows: pd.DataFrame, measure: str, alpha: float, openings: Sequence[str] = ("",), end: str = ""
) -> list[str]:
    """A sentence for each row, such as "Risk ratio 0.77 (95% CI 0.64 to 0.91), p = 0.003"."""
    null = float("ratio" in measure)
    show = interval_format(rows[LIMITS].to_numpy(float), null)
    lines = []
    for opening, (estimate, lower, upper, p) in zip(openings, rows[[*LIMITS, "pvalue"]].to_numpy(float), strict=True):
        if np.isnan(estimate):
            words = f"no estimate of the {measure}"
        else:
            interval = f"{confidence(alpha)} CI {show(lower)} to {show(upper)}"
            words = f"{measure} {show(estimate)} ({interval}){end}, {p_equals(p)}"
        lines.append(f"{opening}: {words}" if opening else capital(words))
    return lines


def first_answers(lines: list[str]) -> list[str]:
    """The lines; or of too many, the first and a count of the others."""
    if len(lines) <= MOST_ANSWERS:
        return lines
    return [*lines[: MOST_ANSWERS - 1], f"The table has {len(lines) - MOST_ANSWERS + 1} more."]


def _gravest(notes: Sequence[Note]) -> tuple[list[str], list[str]]:
    """The notes to print, and a line on the rest."""
    groups = alike(notes)
    chosen = [group for group in groups if group[0].severity is not Severity.ROUTINE][:MOST_NOTES]
    printed = [over_subgroups(group) for group in chosen]

    more = len(groups) - len(chosen)
    if more:
        return printed, [f'{counted(more, "more note")}: see summary(notes="all").']
    shortened = any(len({note.body for note in group}) > 1 for group in chosen)
    return printed, ['For each subgroup\'s own figures, see summary(notes="all").'] if shortened else []


def _routine_facts(notes: Sequence[Note]) -> tuple[dict[str, str], set[Note]]:
    """The facts, and the notes that they say in full. What differs between subgroups gives way to what does not."""
    by_label = defaultdict[str, list[Note]](list)
    for note in notes:
        by_label[note.body.partition(": ")[0]].append(note)
    facts, listed = {}, set()
    for label, own in by_label.items():
        common = [note for note in own if note.where is None]
        sentences: Sequence[str] = common or [over_subgroups(group) for group in alike(own)]
        facts[label] = "; ".join(text.replace(f"{label}: ", "", 1).removesuffix(".") for text in sentences)
        listed.update(common)
    return facts, listed


def _beside_estimator(facts: Mapping[str, Any], added: Mapping[str, str]) -> dict[str, Any]:
    """The facts, with some more just after the estimator."""
    items = list(facts.items())
    place = list(facts).index("Estimator") + 1
    return dict([*items[:place], *added.items(), *items[place:]])


def _grid(frame: pd.DataFrame) -> Grid:
    """A frame's cells as text, under a header and beside its index."""

    def label(key: Any) -> str:
        parts = key if isinstance(key, tuple) else (key,)
        return ", ".join(f"{part:.7g}" if isinstance(part, float) else str(part) for part in parts)

    corner = ", ".join(str(name) for name in frame.index.names if name is not None)
    columns = [_cells(frame, k) for k in range(frame.shape[1])]
    body = [[label(key), *row] for key, *row in zip(frame.index, *columns, strict=True)]
    return [[corner, *map(str, frame.columns)], *body]


def _cells(frame: pd.DataFrame, place: int) -> list[str]:
    """A column's values in one format."""

    def floats(names: Collection[Any]) -> list[float]:
        columns = (column for own, column in frame.items() if own in names)
        return [value for column in columns for value in column if isinstance(value, float)]

    name = frame.columns[place]
    # As in statsmodels, the limits of a coefficient are headed "[0.025" and "0.975]".
    precise = name in (*ESTIMATES, *ERRORS, "coef") or str(name).startswith("[0.") or str(name).endswith("]")
    show = format_for(floats(ESTIMATES if name in ESTIMATES else [name]), floats(ERRORS) if precise else ())
    show = p_value if name == "pvalue" else show
    return [show(value) if isinstance(value, float) else number(value) for value in frame.iloc[:, place]]


def _aligned(grid: Grid) -> list[str]:
    """A grid as lines of text: the names to the left, and the numbers to the right."""
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    return [
        row[0].ljust(widths[0]) + "".join(cell.rjust(w + 2) for cell, w in zip(row[1:], widths[1:], strict=True))
        for row in grid
    ]


def _wrapped(text: str, width: int, lead: str, indent: str = "") -> list[str]:
    """Lines, of which the first starts with `lead`, and the others are indented at least as far."""
    lines = textwrap.wrap(
        text,
        width,
        initial_indent=lead,
        subsequent_indent=indent.ljust(len(lead)),
        break_on_hyphens=False,
        break_long_words=False,
    )
    return lines or [lead]


def _html_table(caption: str, grid: Grid, *, header: bool) -> str:
    """With a `header` the cells hold numbers, and are set to the right."""

    def cell(i: int, j: int, text: str) -> str:
        tag = "th" if j == 0 or (header and i == 0) else "td"
        side = "right" if header and j > 0 else "left"
        return f'<{tag} style="text-align:{side}">{html.escape(text)}</{tag}>'

    rows = ["".join(cell(i, j, text) for j, text in enumerate(row)) for i, row in enumerate(grid)]
    return f"<table><caption>{html.escape(caption)}</caption><tr>{'</tr><tr>'.join(rows)}</tr></table>"


def _latex_table(caption: str, grid: Grid, *, header: bool) -> str:
    columns = len(grid[0])
    layout = "l" + "r" * (columns - 1) if header else r"lp{0.6\linewidth}"
    body = [" & ".join(cell.translate(_LATEX) for cell in row) + r" \\" for row in grid]

    head = []
    if caption:
        head.append(rf"\multicolumn{{{columns}}}{{l}}{{\textbf{{{caption.translate(_LATEX)}}}}} \\")
    if header:
        head.append(body.pop(0))
    if head:
        head.append(r"\midrule")
    return "\n".join([rf"\begin{{tabular}}{{{layout}}}", r"\toprule", *head, *body, r"\bottomrule", r"\end{tabular}"])
