"""Write the tables of docs/recipe.md from the pydantic models: python ci/recipe_page.py"""

import json
import re

from recipe_keys import ROOT, Key, sections

PAGE = ROOT / "docs/recipe.md"
MARK = "<!-- `python ci/recipe_page.py` writes the rest of this page from the models. -->\n"


def _row(key: Key) -> str:
    bounds = " and ".join(dict.fromkeys(key.bounds))
    forms = [
        f"{form} {bounds}".strip() if form in ("integer", "number") else form for form in key.forms
    ]
    default = "required" if key.default is None else f"`{_bare(key.default)}`"
    cells = f"`{key.name}`", ", ".join(forms), default, key.meaning.rstrip(".")
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _bare(default: str) -> str:
    return json.loads(default) if re.fullmatch(r'"[\w-]+"', default) else default


def page() -> str:
    """The page as it should be: its own prose, then a table for each section."""
    prose, mark, _ = PAGE.read_text(encoding="utf-8").partition(MARK)
    lines = []
    for title, about, keys in sections():
        lines += ["", f"### {title}"]
        lines += ["", about] if about else []
        if keys:
            lines += ["", "| Key | Takes | Default | Meaning |", "|---|---|---|---|"]
            lines += map(_row, keys)
    return prose + (mark or MARK) + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
