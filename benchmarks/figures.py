"""The suite's results as Markdown tables and an SVG chart."""

import html
import statistics

TITLES = {"graphweld": "graphweld", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
COLOURS = {"graphweld": "#d9480f", "onnxruntime": "#868e96", "openvino": "#74a9d8"}


def markdown(header: list[str], rows: list[list[str]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def race_table(results: dict) -> str:
    engines = ["graphweld", *results["against"]]
    unit, figure = ("mean ms", "mean_ms") if results.get("busy") else ("ms", "p50_ms")
    header = ["workload", *(f"{TITLES[name]} {unit}" for name in engines)]
    header += ["speed over the faster peer", "share of f32 peak", "largest difference", "steps by tier"]
    rows = []
    for name, result in results["workloads"].items():
        differences = [result["engines"][peer]["max_relative_difference"] for peer in results["against"]]
        tiers = result["engines"]["graphweld"]["tiers"]
        rows.append(
            [
                name,
                *(f"{result['engines'][engine][figure]:.2f}" for engine in engines),
                f"{result['ratio']:.2f}x",
                f"{result['share_of_peak']:.0%}",
                "unlike" if None in differences else f"{max(differences):.0e}",
                ", ".join(f"{count} {tier}" for tier, count in sorted(tiers.items())),
            ]
        )
    rows.append(["geometric mean", *[""] * len(engines), f"**{results['geometric_mean']:.2f}x**", "", "", ""])
    return markdown(header, rows)


def ablation_table(results: dict) -> str:
    """Each cell is graphweld's speed with a technique over its speed without."""
    rows = []
    for technique in results["ablate"]:
        ratios = [result["engines"][f"without {technique}"]["ratio"] for result in results["workloads"].values()]
        rows.append([f"`{technique}`", *(f"{ratio:.2f}x" for ratio in (*ratios, statistics.geometric_mean(ratios)))])
    return markdown(["gain from", *results["workloads"], "geometric mean"], rows)


def chart(results: dict) -> str:
    """Bars of each engine's speed, with the faster peer's as 1."""
    engines = ["graphweld", *results["against"]]
    left, top, span, bar = 120, 64, 500, 10
    band = bar * len(engines) + 12
    bottom = top + band * len(results["workloads"])
    unit = span / max(1, *(result["ratio"] for result in results["workloads"].values()))
    title = f"Speed over the faster peer: {results['precision']}, {results['threads']} threads, {results['processor']}"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 780 {bottom + 24}" width="780"'
        ' font-family="sans-serif" font-size="12" fill="#212529">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="12" y="22" font-size="14" font-weight="bold">{html.escape(title)}</text>',
    ]
    for position, engine in enumerate(engines):
        x = left + 130 * position
        parts.append(f'<rect x="{x}" y="38" width="{bar}" height="{bar}" fill="{COLOURS[engine]}"/>')
        parts.append(f'<text x="{x + 15}" y="47">{TITLES[engine]}</text>')
    for row, (name, result) in enumerate(results["workloads"].items()):
        y = top + row * band
        parts.append(f'<text x="{left - 8}" y="{y + band // 2 - 2}" text-anchor="end">{name}</text>')
        for position, engine in enumerate(engines):
            width = unit * result["ratio"] / result["engines"][engine].get("ratio", 1)
            parts.append(
                f'<rect x="{left}" y="{y + position * bar}" width="{width:.1f}" height="{bar - 1}"'
                f' fill="{COLOURS[engine]}"/>'
            )
        label = f"{result['ratio']:.2f}x, {result['share_of_peak']:.0%} of peak"
        parts.append(f'<text x="{left + unit * max(1, result["ratio"]) + 6:.1f}" y="{y + 9}">{label}</text>')
    parts.append(f'<path d="M{left + unit:.1f} {top - 6}V{bottom}" stroke="#212529" stroke-dasharray="3 3"/>')
    parts.append(f'<text x="{left + unit:.1f}" y="{bottom + 14}" text-anchor="middle">1x</text>')
    return "\n".join([*parts, "</svg>\n"])
