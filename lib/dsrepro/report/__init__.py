"""Plots, papermill, HTML and Markdown."""
