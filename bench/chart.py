"""Draw the chat rates of the last run as docs/performance.svg."""

import sys

from bench import results
from bench.gateways import OURS
from bench.rig import ROOT

WIDTH, LEFT, LONGEST, TOP, ROW = 720, 190, 450, 64, 36


def draw() -> int:
    runs = results.load()
    run, compiled = runs.get("chat"), runs.get("compiled")
    if not run or not compiled:
        sys.exit("There are no figures to draw: run `python -m bench chat compiled` first.")
    figures, versions = run["figures"], run["versions"] | compiled["versions"]
    rates = {name: figures[name]["value"] for name in ["bare relay", OURS, "Portkey", "LiteLLM"] if name in figures}
    for name in ("Ferro", "SMG"):  # they ran at another time, so their rates are scaled by ours
        if ratio := compiled["figures"].get(f"{OURS} / {name}"):
            rates[name] = rates[OURS] / ratio["value"]
    height, title = TOP + ROW * len(rates) + 8, "Chat requests per second on one core"
    # The chart has its own ground: an image cannot tell which theme the page around it uses.
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" role="img"'
        ' font-family="system-ui, sans-serif" font-size="14">',
        f"<title>{title}</title>",
        "<style>.ground{fill:#fff} text{fill:#1f2328} .bar{fill:#8c959f} .ours{fill:#0969da}"
        " @media (prefers-color-scheme:dark){.ground{fill:#0d1117} text{fill:#e6edf3} .ours{fill:#4493f8}}"
        "</style>",
        f'<rect class="ground" width="{WIDTH}" height="{height}" rx="8"/>',
        f'<text x="16" y="28" font-size="16" font-weight="600">{title}</text>',
        f'<text x="16" y="48" font-size="12">32 connections, a 1 KB prompt, an instant upstream;'
        f" median of {run['rounds']} rounds</text>",
    ]
    for row, (name, rate) in enumerate(sorted(rates.items(), key=lambda item: -item[1])):
        y, length = TOP + row * ROW, LONGEST * rate / max(rates.values())
        label = f"{name} {versions.get(name, '')}".strip()
        parts += [
            f'<text x="{LEFT - 12}" y="{y + 17}" text-anchor="end">{label}</text>',
            f'<rect class="{"ours" if name == OURS else "bar"}" x="{LEFT}" y="{y}" width="{length:.1f}" height="24"/>',
            f'<text x="{LEFT + length + 8:.1f}" y="{y + 17}">{rate:,.0f}</text>',
        ]
    (ROOT / "docs/performance.svg").write_text("\n".join([*parts, "</svg>\n"]))
    print("Wrote docs/performance.svg")
    return 0
