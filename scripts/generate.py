"""Write what is derived from the configuration model: `app/` and the docs' table of keys."""

from pathlib import Path

from sojourn.config import Config, flower_app, radios, recipes, settings

ROOT = Path(__file__).parent.parent
TABLE_HEAD = "| Key | Default | Meaning |\n|---|---|---|\n"
DEPENDENT_HEAD = """
## Defaults that depend on others

The starred defaults above are the `paper` recipe's. Where a column here applies and has a value,
that is the default. Those with † are the default radio's, and follow
[`radio.preset`](world.md#radios).

| Key | `tuned` recipe | `tuned`, under DP | `motion`, without DP | `task.name=radio` |
|---|---|---|---|---|
"""


def generated() -> dict[str, str]:
    files = {f"app/{name}": text for name, text in flower_app.flower_app("sojourn-app", {}).items()}
    rows = []
    for key, value in (settings.dump(Config()) | {"fleet.size": settings.AUTO}).items():
        shown = f"`{str(value).lower()}`" if value != "" else ""
        starred = "*" * (key in recipes.KEYS) + "†" * (key in radios.KEYS)
        meaning = " ".join(settings.FIELDS[key].description.split())
        rows.append(f"| `{key}` | {shown}{starred} | {meaning} |\n")
    rows.append(DEPENDENT_HEAD)
    for key in recipes.KEYS:
        cells = (
            f"`{str(each[key]).lower().replace('none', 'none' if each[key] else 'auto')}`"
            if key in each
            else ""
            for each in recipes.ALL
        )
        rows.append(f"| `{key}` | {' | '.join(cells)} |\n")
    page = (ROOT / "docs/configuration.md").read_text(encoding="utf-8")
    return files | {"docs/configuration.md": page.split(TABLE_HEAD)[0] + TABLE_HEAD + "".join(rows)}


if __name__ == "__main__":
    flower_app.write(ROOT, generated())
