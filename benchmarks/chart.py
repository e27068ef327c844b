#!/usr/bin/env python3
"""Draw the decode rates that `gpu_speed.py --out` wrote, as multiples of llama.cpp's.

usage: chart.py RESULTS.json OUT.svg
"""

import json
import sys
from pathlib import Path
from xml.sax.saxutils import escape

LEFT, BARS, RIGHT, TOP, PITCH = 250, 400, 110, 62, 26


def draw(rows):
    scale, height = BARS / max(row["tg"] / row["peer_tg"] for row in rows), TOP + PITCH * len(rows) + 12
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {LEFT + BARS + RIGHT} {height}" role="img" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="#fff" rx="6"/>',
        '<text x="12" y="24" font-size="15" font-weight="bold">Decode speed on an H100, against llama.cpp</text>',
    ]
    for place, row in enumerate(rows):
        y, lead = TOP + PITCH * place, row["tg"] / row["peer_tg"]
        label = f"{row['device']}, {row['model']}" + (f", depth {row['depth']:,}" if row["depth"] else "")
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{lead * scale:.0f}" height="19" fill="#4c8dd6"/>',
            f'<text x="{LEFT + lead * scale + 6:.0f}" y="{y + 14}">{lead:.2f}x, {row["tg"]:,.0f}/s</text>',
        ]
    peer = f"{LEFT + scale:.0f}"
    parts += [
        f'<path d="M{peer} {TOP - 8}V{height - 12}" stroke="#1f2328" stroke-dasharray="4 3"/>',
        f'<text x="{peer}" y="{TOP - 14}" text-anchor="middle">llama.cpp</text>',
    ]
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    results = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(
        draw([row for row in results if row["tg"] and row["peer_tg"] and not row.get("options")])
    )
