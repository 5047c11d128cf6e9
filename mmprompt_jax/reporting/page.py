"""Writes report.html, and the files of the tables and figures that it shows and links."""

import base64
import pathlib
from collections.abc import Mapping, Sequence

import jinja2

from data_pipelines.formats import spreadsheet
from mmprompt_jax.reporting import latex
from mmprompt_jax.reporting.figures import Figure
from mmprompt_jax.reporting.mistakes import Gallery
from mmprompt_jax.reporting.report_table import ReportTable
from mmprompt_jax.runs.folder import CSV, PAGE, REPORTED, RunFolder

Part = ReportTable | Figure | Gallery


def write(folder: RunFolder, facts: Mapping[str, str], parts: Sequence[Part]) -> None:
    """Writes the page and the files of its parts, in place of an earlier report.

    Args:
      folder: The folder of the run or the sweep.
      facts: The short list at the top of the page, by heading.
      parts: What follows it.
    """
    files: dict[str, bytes] = {}
    tables_by_csv_path = {}
    for part in parts:
        paths = _paths(part)
        if isinstance(part, Figure):
            for suffix, data in part.render().items():
                files[paths[suffix.upper()]] = data
        elif isinstance(part, ReportTable) and part.header:
            # With the folder's name in their labels, tables of several reports can share a paper.
            source = latex.source(part, label=f"{folder.path.name}-{part.name}")
            files[paths["LaTeX"]] = source.encode(errors="replace")
            files[paths["Markdown"]] = part.markdown().encode(errors="replace")
            tables_by_csv_path[paths["CSV"]] = part
    files[PAGE] = _html(folder.path.name, facts, parts, files).encode(errors="replace")

    folder.remove_report()
    # The list is written first, so that the next report removes these files even after a crash.
    folder.write_json(REPORTED, {"files": [*files, *tables_by_csv_path]})
    for path, table in tables_by_csv_path.items():
        spreadsheet.write_csv(folder.path / path, table.header, table.rows)
    for path, data in files.items():
        folder.write_bytes(path, data)


def _paths(part: Part) -> dict[str, str]:
    """Returns where a part's files lie in the report's folder, by the text of their links."""
    if isinstance(part, Figure):
        return {"PDF": f"figures/{part.name}.pdf", "PNG": f"figures/{part.name}.png"}
    if isinstance(part, ReportTable) and part.header:
        stem = f"tables/{part.name}"
        paths = {"LaTeX": f"{stem}.tex", "CSV": f"{stem}.csv", "Markdown": f"{stem}.md"}
        return paths | {part.link: part.link} if part.link else paths
    return {}


def _html(
    name: str, facts: Mapping[str, str], parts: Sequence[Part], files: Mapping[str, bytes]
) -> str:
    """Returns the page, which holds its pictures, so that it can be sent without the folder."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    template = pathlib.Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        name=name, facts=facts, parts=parts, files=files, paths=_paths, results_csv=CSV
    )
