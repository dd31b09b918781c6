"""Render saved results: python -m benchmarks.report build/bench.json --svg docs/benchmarks.svg"""

import argparse
import json
import math
from pathlib import Path
from statistics import median

from .measure import BUSY, SCALES, WORKLOADS

TIMES = {"pause": "Pause", "disk": "Time to disk", "restart": "Restart"}
NAMES = {"ckpt": "ckpt", "criu": "CRIU"}
COLOURS = {"ckpt": "#0072b2", "criu": "#e69f00"}


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def spread(values, unit=1e-3):
    """The median and the range; by default of seconds, in milliseconds."""
    low, middle, high = (number(pick(values) / unit) for pick in (min, median, max))
    return f"{middle} ({low}-{high})" if len(values) > 1 else middle


def ratio(values, base):
    quotient = median(values) / median(base)
    return f"1/{1 / quotient:.0f}" if quotient < 0.1 else f"{quotient:.2f}"


def mebibytes(values):
    return number(median(values) / 2**20)


def table(header, rows):
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def compare(cases):
    loads = {WORKLOADS[case][0]: tools for case, tools in cases.items() if case in WORKLOADS}
    for figure, title in {**TIMES, "bytes": "Image"}.items():
        unit, show = ("MiB", mebibytes) if figure == "bytes" else ("ms", spread)
        rows = []
        for load, tools in loads.items():
            series = [tools[tool][figure] if tool in tools else None for tool in NAMES]
            rows.append([load, *(show(each) if each else "" for each in series), ratio(*series) if all(series) else ""])
        yield table([f"{title}, {unit}", *NAMES.values(), "Ratio"], rows)
    raw = cases["disk"]["raw"]
    yield f"With direct I/O the disk writes {spread(raw['write'], 1e9)} GB/s and reads {spread(raw['read'], 1e9)} GB/s."


def overhead(cases):
    rows = []
    for case, variants in cases.items():
        plain, supervised = variants["plain"]["time"], variants["ckpt"]["time"]
        rows.append([BUSY[case], spread(plain), spread(supervised), f"{median(supervised) / median(plain) - 1:+.1%}"])
    yield table(["Between checkpoints, ms", "Alone", "Under ckpt", "Cost"], rows)


def incremental(cases):
    full, changed = cases["random"]["full"], cases["random"]["changed"]
    figures = {
        "bytes": ("Written, MiB", mebibytes),
        "disk": ("Time to disk, ms", spread),
        "pause": ("Pause, ms", spread),
    }
    rows = [
        [title, show(full[figure]), show(changed[figure]), ratio(changed[figure], full[figure])]
        for figure, (title, show) in figures.items()
    ]
    yield table(["Incremental, 1 GiB", "First", "1 % of pages changed", "Ratio"], rows)


def scale(cases):
    rows = []
    for case, variants in cases.items():
        full, tenth = variants["full"], variants["tenth"]
        times = (f"{spread(full[figure])}, x{ratio(full[figure], tenth[figure])}" for figure in TIMES)
        rows.append([SCALES[case][0], *times, number(max(full["own"]) / 2**20)])
    yield table(["Scale, ms, and against a tenth of the size", *TIMES.values(), "ckpt's peak memory, MiB"], rows)


def snapshot(cases):
    before, peak = (spread(cases["random"]["ckpt"][figure], 2**20) for figure in ("before", "peak"))
    yield f"An idle job of {before} MiB and its snapshot together peak at {peak} MiB."


TABLES = {section.__name__: section for section in (compare, overhead, incremental, scale, snapshot)}


def markdown(results):
    parts = [f"{results['machine']}. Medians of {results['repeats']} interleaved runs, with their range."]
    parts += [part for name, render in TABLES.items() if name in results for part in render(results[name])]
    return "\n\n".join(parts)


def chart(cases):
    """One panel a figure, with a pair of bars for each workload. The scale is logarithmic, from 1 ms to 10 s."""
    loads = [case for case in WORKLOADS if case in cases]
    left, panel, decade, top, row = 160, 250, 48, 50, 38
    bottom = top + row * len(loads)
    shapes = ['<rect width="100%" height="100%" fill="white"/>']

    def text(x, y, content, style=""):
        shapes.append(f'<text x="{x:.0f}" y="{y}" {style}>{content}</text>')

    for index, (tool, name) in enumerate(NAMES.items()):
        text(10 + 45 * index, 28, name, f'fill="{COLOURS[tool]}" font-weight="bold"')
    for line, case in enumerate(loads):
        text(10, top + row * line + 18, WORKLOADS[case][0])
    for column, (figure, title) in enumerate(TIMES.items()):
        x = left + panel * column
        text(x, 28, f"{title}, ms (log scale)", 'font-weight="bold"')
        for power in range(5):
            shapes.append(f'<path d="M{x + decade * power} {top - 8}V{bottom}" stroke="#ddd"/>')
            text(x + decade * power, bottom + 14, number(10**power), 'text-anchor="middle" fill="#666"')
        for line, case in enumerate(loads):
            for index, tool in enumerate(tool for tool in NAMES if tool in cases[case]):
                value = median(cases[case][tool][figure]) * 1000
                y, width = top + row * line + 14 * index, max(1, decade * math.log10(value))
                shapes.append(f'<rect x="{x}" y="{y}" width="{width:.0f}" height="12" fill="{COLOURS[tool]}"/>')
                text(x + width + 4, y + 10, number(value))
    size = f'width="{left + panel * len(TIMES)}" height="{bottom + 24}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, *shapes, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--svg", type=Path, help="also draw the comparison there")
    options = parser.parse_args()
    results = json.loads(options.results.read_text())
    if options.svg:
        if "compare" not in results:
            parser.error(f"{options.results} has no comparison to draw")
        options.svg.write_text(chart(results["compare"]))
    print(markdown(results))


if __name__ == "__main__":
    main()
