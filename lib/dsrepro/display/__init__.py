"""Shows findings and records as figures, Markdown and terminal text. Nothing here decides a verdict.

terminal.py       A finding as a command prints it. Open this first to follow a command's output.
cause_plots.py    The figures of `dsrepro.plots` that show a cause: a gap in loss, an overflow, or work.
memory_plots.py   Those that show memory.
chart.py          `Chart`, which every figure is, with the style and the colours that they share.
text_figures.py   The same figures in text, for a comment that has no picture.
markdown.py       Text, code and tables as GitHub's Markdown.
"""
