"""Markdown tables of whatever figures the workspaces hold."""

from pathlib import Path


def figures(workspace, method, size, kind):
    """A method's summary with the judge's figures, which is empty until it has been judged."""
    summary = workspace.stored(f"{method}-{size}")
    judged = summary and workspace.stored(f"{Path(summary['output']).name}-on-{kind}")
    return summary | judged if judged else {}


def kl(result, limit=None):
    """The KL, with the settings that won, and with the size if that is over the limit."""
    if not result:
        return ""
    notes = [result["settings"]] if "settings" in result else []
    if limit and result["size"] > limit["size"]:
        notes.append(f"{megabytes(result)} MB")
    return f"{result['kl']:.4f}" + (f" ({'; '.join(notes)})" if notes else "")


def megabytes(result):
    return f"{result['size'] / 1e6:.1f}" if result else ""


def gain(ours, baseline):
    return f"{1 - ours['kl'] / baseline['kl']:.0%}" if ours and baseline else ""


def own_report(ours):
    """What the command said of its own result, and the time that it took."""

    def cell(template, *keys):
        values = [ours.get(key) for key in keys]
        return "" if None in values else template.format(*values)

    return {
        "`measured_kl`": cell("{:.4f} ± {:.4f}", "measured_kl", "measured_kl_stderr"),
        "`predicted_kl`": cell("{:.4f}", "predicted_kl"),
        "CPU seconds": cell("{:.0f}", "cpu_seconds"),
    }


def gguf_row(workspace, size, kind):
    methods = ("preset", "stock", "earlier", "auto-round", "ours")
    preset, stock, earlier, auto_round, ours = (figures(workspace, method, size, kind) for method in methods)
    return {
        "Model": Path(workspace.model).name,
        "Size of": size,
        "MB": megabytes(preset),
        "Preset": kl(preset),
        "Best stock recipe": kl(stock, preset),
        "Earlier release": kl(earlier, preset),
        "auto-round": kl(auto_round, preset),
        "Ours": kl(ours, preset),
        "Less than stock": gain(ours, stock),
        "Less than earlier": gain(ours, earlier),
    } | own_report(ours)


def folder_row(workspace, scheme, kind):
    gptq, ours = (figures(workspace, method, scheme, kind) for method in ("gptq", "ours"))
    return {
        "Model": Path(workspace.model).name,
        "Scheme": scheme,
        "MB": megabytes(gptq),
        "GPTQ": kl(gptq),
        "Ours": kl(ours, gptq),
        "Less than GPTQ": gain(ours, gptq),
    } | own_report(ours)


def print_table(rows):
    if rows:
        lines = [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]
        print(*(f"| {' | '.join(cells)} |" for cells in lines), sep="\n", end="\n\n")
