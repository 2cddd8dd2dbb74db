"""The race as an SVG bar chart."""

import math

ROW, TOP, LEVEL, PER_DOUBLING, WIDTH = 18, 44, 250, 130, 700


def bar_chart(ratios):
    """A bar for each workload, from "level" to its ratio, on a logarithmic axis."""
    bottom = TOP + ROW * len(ratios)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 10}" style="font: 12px sans-serif">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="8" y="16" font-weight="bold">The speed of fusedflow over that of the fastest peer</text>',
    ]
    for doublings in range(4):
        x = LEVEL + PER_DOUBLING * doublings
        parts.append(f'<path d="M{x} {TOP - 4}V{bottom}" stroke="#bbb"/>')
        parts.append(f'<text x="{x}" y="{TOP - 8}" text-anchor="middle">{2**doublings}x</text>')
    for row, (name, ratio) in enumerate(ratios.items()):
        y, end = TOP + ROW * row, round(LEVEL + PER_DOUBLING * math.log2(ratio))
        parts += [
            f'<text x="8" y="{y + 12}">{name}</text>',
            f'<path d="M{LEVEL} {y + 8}H{end}" stroke-width="12" stroke="{"#2a6fb0" if ratio >= 1 else "#c8501e"}"/>',
            f'<text x="{max(end, LEVEL) + 4}" y="{y + 12}">{ratio:.2f}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
