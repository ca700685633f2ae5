"""Write what is derived from the configuration model: `app/` and the docs' table of keys."""

from pathlib import Path

from sojourn import scaffold, settings

ROOT = Path(__file__).parent.parent
TABLE_HEAD = "| Key | Default | Meaning |\n|---|---|---|\n"


def generated() -> dict[str, str]:
    files = {f"app/{name}": text for name, text in scaffold.flower_app("sojourn-app", {}).items()}
    rows = []
    for key, value in (settings.dump(settings.load()) | {"fleet.size": settings.AUTO}).items():
        shown = f"`{str(value).lower()}`" if value != "" else ""
        rows.append(f"| `{key}` | {shown} | {settings.FIELDS[key].description} |\n")
    page = (ROOT / "docs/configuration.md").read_text(encoding="utf-8")
    return files | {"docs/configuration.md": page.split(TABLE_HEAD)[0] + TABLE_HEAD + "".join(rows)}


if __name__ == "__main__":
    scaffold.write(ROOT, generated())
