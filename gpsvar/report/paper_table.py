"""What the tables for a paper share: they print whole, and leave as HTML or LaTeX."""

from gpsvar.report.summary import Reported

INDENT = "\N{NO-BREAK SPACE}" * 3  # HTML and LaTeX would swallow plain spaces


class PaperTable(Reported):
    def as_html(self) -> str:
        """The table and its notes as HTML, which a word processor opens."""
        return self.summary().as_html()

    def as_latex(self) -> str:
        """The table and its notes as LaTeX. It needs the booktabs package."""
        return self.summary().as_latex()

    def __repr__(self) -> str:
        return self.summary().as_text()
