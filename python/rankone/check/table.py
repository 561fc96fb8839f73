"""The report as one Markdown table, in ASCII, which reads as well in a terminal as in an issue."""

from rankone._tools.output import Record, table

_MOST_PROBLEMS = 12


def as_table(report: Record) -> str:
    machine = report["machine"]
    lines = [
        "rankone {rankone}, torch {torch}, Python {python}, {system}".format(**machine),
        "{device}: {hardware}; {threads} threads; CPU kernels: {cpu_kernels}; "
        "CUDA kernels: {cuda_kernels}".format(**machine),
        "",
        _grid(report),
        "",
        "Errors are relative to the step that the float64 equations take.",
        f"Times are on {report['workload']}.",
    ]
    if report["no_fused_path"]:
        lines.append(f"There is no fused path: {report['no_fused_path']}")
    problems = [
        f"- {', '.join(filter(None, (each['case'], each['path'], each.get('check', 'timing'))))}: "
        f"{each['problem']}"
        for each in report["checks"] + report["timings"]
        if each["problem"]
    ]
    if len(problems) > _MOST_PROBLEMS:
        problems[_MOST_PROBLEMS:] = [f"- {len(problems) - _MOST_PROBLEMS} more, which --json lists"]
    verdict = "All checks passed." if report["passed"] else "FAILED. Please report this output."
    return "\n".join([*lines, *problems, "", f"{verdict} {report['advice']}"])


def _grid(report: Record) -> str:
    rows: dict[tuple[str, str | None], dict[str, str]] = {}
    for check in report["checks"]:
        rows.setdefault((check["case"], check["path"]), {})[check["check"]] = _cell(check)
    headings = list(dict.fromkeys(check["check"] for check in report["checks"]))
    times = {(each["case"], each["path"]): each["milliseconds"] for each in report["timings"]}
    adamw = times.get(("fused AdamW", None))
    for key, time in times.items():
        cells = rows.setdefault(key, {})
        cells["ms"] = "FAIL" if time is None else f"{time:.2f}"
        if time and adamw:
            cells["x AdamW"] = f"{time / adamw:.2f}"
    headings += ["ms", "x AdamW"]
    cases = list(dict.fromkeys(case for case, _ in rows))
    lines = [
        [case, path or "-", *(rows[case, path].get(heading, "-") for heading in headings)]
        for case, path in sorted(rows, key=lambda key: cases.index(key[0]))
    ]
    return table(["optimizer", "path", *headings], lines, text_columns=2)


def _cell(check: Record) -> str:
    if not check["passed"]:
        return "FAIL"
    return f"{check['error']:.0e}" if check["error"] else "ok"
