"""Renders the CPU time of one call, by workload and proxy, as an SVG bar chart."""

from compare import MetricsByProxy

COLORS = {"HAProxy": "#a0a7b0", "Envoy": "#b4559b", "callward": "#1668b8"}
LEGEND = {"HAProxy": "HAProxy: mTLS only", "Envoy": "Envoy: policy, no scan", "callward": "callward: every control"}

# All dimensions are in pixels.
CHART_WIDTH = 720
LEFT_MARGIN = 130
RIGHT_MARGIN = 50
TOP_MARGIN = 56
BAR_HEIGHT = 15
GROUP_GAP = 14
LEGEND_ENTRY_WIDTH = 190


def render_text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="#1f2328">{text}</text>'


def render_bar(x: float, y: float, width: float, color: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{BAR_HEIGHT - 2}" fill="{color}"/>'


def render_chart(metrics_by_workload: dict[str, MetricsByProxy]) -> str:
    max_cpu_us = max(metrics[name].cpu_us for metrics in metrics_by_workload.values() for name in COLORS)
    pixels_per_us = (CHART_WIDTH - LEFT_MARGIN - RIGHT_MARGIN) / max_cpu_us
    elements = [render_text(LEFT_MARGIN, 18, "CPU for one call, in microseconds (less is better)")]
    for index, (name, color) in enumerate(COLORS.items()):
        x = LEFT_MARGIN + LEGEND_ENTRY_WIDTH * index
        elements += [render_bar(x, 28, BAR_HEIGHT, color), render_text(x + 20, 39, LEGEND[name])]
    y = TOP_MARGIN
    for workload, metrics in metrics_by_workload.items():
        elements.append(render_text(LEFT_MARGIN - 10, y + 26, workload, "end"))
        for name, color in COLORS.items():
            cpu_us = metrics[name].cpu_us
            bar_width = cpu_us * pixels_per_us
            elements.append(render_bar(LEFT_MARGIN, y, bar_width, color))
            elements.append(render_text(LEFT_MARGIN + bar_width + 5, y + 11, f"{cpu_us:.0f}"))
            y += BAR_HEIGHT
        y += GROUP_GAP
    start_tag = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{CHART_WIDTH}" height="{y}" '
        'font-family="sans-serif" font-size="12">'
    )
    return "\n".join([start_tag, '<rect width="100%" height="100%" fill="white"/>', *elements, "</svg>\n"])
