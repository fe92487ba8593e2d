"""From the evidence to the report. notebooks/05_report.ipynb calls each section, and `publish` writes the files.

    sections.py                     the sections on training runs: each picks its rows, and fills a template
    sweep.py, tuning.py, study.py   the sections on the sweep, the search and the published study
    templates/                      each section's prose and captions
    tables.yaml                     each table's columns, with their titles and formats
    layout.py, markup.py, tables.py  placing a section's parts; filling a template; a table as HTML and CSV
    figures.py, plots.py            the style of figures; each plot
    live.py                         what the other notebooks show while they work
    publish.py, html.py, pdf.py     from the executed notebook to report.html and report.pdf

The documented names are exported by `segbench_lib.analysis`, where notebooks import them.
"""
