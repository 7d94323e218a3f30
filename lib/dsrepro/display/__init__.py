"""Shows findings and records as figures, Markdown and terminal text. Nothing here decides a verdict.

terminal.py       A finding as a command prints it. Open this first to follow a command's output.
plots.py          `dsrepro.plots`: the figures that notebooks call for. Open this first for a figure.
cause_plots.py    Those of them that show a cause: a small gap in loss, an overflow, or extra work.
memory_plots.py   Those of them that show memory.
chart.py          `Chart`, which every figure is, with the style and the colours that they share.
text_figures.py   The same figures in text, for a comment that has no picture.
markdown.py       Text, code and tables as GitHub's Markdown.
"""
