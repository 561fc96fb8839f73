"""The report: one HTML file that needs nothing else."""

import base64
from importlib import resources

import jinja2

from rankone.recipes.comparison import plots
from rankone.recipes.comparison.decision import in_words, ranked
from rankone.recipes.comparison.table import caveats, decision_table, result_table
from rankone.recipes.training.run_folder import Record


def render_report(results: Record) -> str:
    def chart(*panels: plots.Panel) -> str:
        image = base64.b64encode(plots.render(results, panels, "svg")).decode()
        return f"data:image/svg+xml;base64,{image}"

    source = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    return pages.from_string(source).render(
        results=results,
        entries=ranked(results),
        result_table=result_table(results),
        decision_table=decision_table(results),
        decision=in_words(results),
        caveats=caveats(results),
        loss_chart=chart(plots.loss_by_step, plots.loss_by_time),
        sensitivity_chart=chart(plots.sensitivity) if results["search_runs"] > 1 else None,
    )
