"""Draws the manual's figure of an edit: the top of a real run's `--trace` page.

python tools/draw_edit.py docs/images/edit.png
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PROMPT = """Fix the typo in this code.

```python
def order_price(items, discount, tax_rate):
    total = sum(item.price * item.quantity for item in items)
    if discount is not None:
        totl -= discount.amount
    shipping = 0 if len(items) > 10 else 4.95
    return round(total * (1 + tax_rate) + shipping, 2)
```"""
# With a seed, drafts are sized by fixed costs, so the passes do not depend on the machine's load.
OPTIONS = "--seed", "0", "--max-tokens", "200"
ONLY_THE_TEXT = """<style>
h1, #key ~ * { display: none !important; }
#text { max-height: none !important; }
</style>"""
WIDTH, LINE_HEIGHT, MARGINS = 620, 21, 60


def main(picture: Path) -> None:
    browser = next(filter(shutil.which, ("chromium", "chromium-browser", "google-chrome")), None)
    if browser is None:
        sys.exit("Drawing the figure needs chromium.")
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder, "edit.html")
        generate = [sys.executable, "-m", "mlx_commit", "generate", PROMPT, *OPTIONS]
        answer = subprocess.check_output([*generate, "--trace", page], text=True)
        print(answer, end="")
        page.write_text(page.read_text("utf-8") + ONLY_THE_TEXT, "utf-8")
        height = LINE_HEIGHT * len(answer.splitlines()) + MARGINS
        command = [
            browser,
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            *(["--no-sandbox"] if os.geteuid() == 0 else []),
            f"--user-data-dir={folder}/profile",
            "--hide-scrollbars",
            "--force-device-scale-factor=2",
            f"--window-size={WIDTH},{height}",
            f"--screenshot={picture.resolve()}",
            page.as_uri(),
        ]
        # The threads of a preloaded BLAS stop chromium from starting.
        environment = os.environ | {"LD_PRELOAD": ""}
        subprocess.run(command, check=True, capture_output=True, timeout=120, env=environment)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
