"""Plots latency against throughput as an SVG image."""

import math

from headrace.bench.curve import Point

LEFT, TOP, RIGHT, BOTTOM = 60, 40, 620, 350
COLOURS = {"p50": "#2b7bba", "p95": "#d9822b", "p99": "#b03a48"}


def plot(points: list[Point], slo: float) -> str:
    x_ticks = _ticks(max(point.throughput for point in points))
    y_ticks = _ticks(max(slo, *(getattr(p, name) or 0 for p in points for name in COLOURS)))

    def x(throughput: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * throughput / x_ticks[-1], 1)

    def y(seconds: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * seconds / y_ticks[-1], 1)

    elements = ['<rect width="100%" height="100%" fill="white"/>']
    for tick in y_ticks:
        elements.append(f'<path d="M{LEFT} {y(tick)}H{RIGHT}" stroke="#ddd"/>')
        elements.append(_text(LEFT - 8, y(tick) + 4, f"{tick:g}", "end"))
    elements += (_text(x(tick), BOTTOM + 18, f"{tick:g}") for tick in x_ticks)
    elements.append(_text((LEFT + RIGHT) / 2, BOTTOM + 40, "Jobs completed a second"))
    elements.append(_text(LEFT, TOP - 16, "Seconds from submit to result", "start"))
    elements.append(f'<path d="M{LEFT} {y(slo)}H{RIGHT}" stroke="#333" stroke-dasharray="5"/>')
    elements.append(_text(LEFT + 4, y(slo) + 14, "SLO", "start"))
    for number, (name, colour) in enumerate(COLOURS.items()):
        coordinates = [
            (x(p.throughput), y(s)) for p in points if (s := getattr(p, name)) is not None
        ]
        line = " ".join(f"{a},{b}" for a, b in coordinates)
        elements.append(
            f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>'
        )
        elements += (f'<circle cx="{a}" cy="{b}" r="3" fill="{colour}"/>' for a, b in coordinates)
        elements.append(_text(RIGHT - 80 + 40 * number, TOP - 16, name, "end", colour))
    head = 'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 400" font-family="sans-serif"'
    return "\n".join([f'<svg {head} font-size="13">', *elements, "</svg>\n"])


def _ticks(maximum: float) -> list[float]:
    """Return round numbers for an axis, from 0 to `maximum` or just past it."""
    maximum = maximum or 1
    power = 10 ** math.floor(math.log10(maximum / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 6 >= maximum)
    return [step * number for number in range(math.ceil(maximum / step) + 1)]


def _text(x: float, y: float, text: str, anchor: str = "middle", colour: str = "#333") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{text}</text>'
