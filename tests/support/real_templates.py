"""The chat templates of real models, which trl ships and `make test-all` installs."""

from pathlib import Path

from tests.support.servers import missing

FOLDER = Path(__file__).parents[2] / "build/trl/trl/chat_templates"
SOURCE = "trl (`make test-all` installs it)"


def real_template(name):
    file = FOLDER / f"{name}.jinja"
    return file.read_text() if file.exists() else missing(SOURCE)


def real_template_files():
    files = [file for file in FOLDER.glob("*.jinja") if not file.stem.endswith("_training")]
    return files or missing(SOURCE)
