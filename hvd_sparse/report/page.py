"""Renders the report as one HTML page, with no other file or script. A trace's text is escaped."""

from collections.abc import Sequence
from html import escape

from hvd_sparse.reducer.stages import STAGES
from hvd_sparse.report.charts import COLOURS, bars
from hvd_sparse.report.summary import Summary, Table, later_steps
from hvd_sparse.report.verdict import verdict

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>hvd_sparse report</title>
<style>
:root { color-scheme: light dark }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 900px; margin: 2em auto; padding: 0 1em }
h2 { font-size: 1.15em; margin-top: 1.6em; overflow-wrap: anywhere }
h3 { font-size: 1em; margin: 1.6em 0 .4em }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .45em 1.2em }
dt { font-weight: 600 } dd { margin: 0; overflow-wrap: anywhere }
.verdict { background: #8882; padding: 1em; border-radius: 6px }
.key { display: inline-block; margin-right: 1em }
i { display: inline-block; width: .8em; height: .8em; margin-right: .35em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: right; padding: .15em 0 .15em 1.5em; border-bottom: 1px solid #8884 }
th:first-child, td:first-child { text-align: left; padding-left: 0; overflow-wrap: anywhere }
svg text { font-size: 12px; fill: currentColor } svg line { stroke: #8885 }
</style>
<h1>Where the time goes</h1>
"""


def render(summaries: Sequence[Summary], remarks: Sequence[str]) -> str:
    meanings = (f"<dt>{_key(name)}</dt><dd>{escape(text)}</dd>" for name, text in STAGES.items())
    return "\n".join(
        [
            _HEAD,
            *(f"<p>{escape(remark)}</p>" for remark in remarks),
            *map(_section, summaries),
            "<h2>The stages</h2><p>Every moment of a step belongs to one of them.</p>",
            f"<dl>{''.join(meanings)}</dl></html>\n",
        ]
    )


def _key(stage: str) -> str:
    return f'<span class="key"><i style="background: {COLOURS[stage]}"></i>{stage}</span>'


def _section(summary: Summary) -> str:
    findings = (f"<dt>{k}</dt><dd>{escape(text)}</dd>" for k, text in verdict(summary).items())
    lead = summary.traces[0]
    keys = f"<p>{''.join(map(_key, STAGES))}</p>"
    steps = later_steps(lead)
    return "\n".join(
        [
            f"<h2>{escape(summary.title)}</h2>",
            f'<dl class="verdict">{"".join(findings)}</dl>',
            f"<h3>Each step of rank {lead.rank}, after the first</h3>{keys}",
            bars(steps, [step.number for step in steps], "step"),
            "<h3>Each rank's mean step</h3>",
            bars(summary.by_rank, [trace.rank for trace in summary.traces], "rank"),
            *map(_table, (summary.stages(), summary.methods(), summary.ranks(), summary.layers())),
        ]
    )


def _table(table: Table) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    rows = [row("th", table.headings), *(row("td", cells) for cells in table.rows)]
    return f"<h3>{escape(table.title)}</h3><table>{''.join(rows)}</table>"
