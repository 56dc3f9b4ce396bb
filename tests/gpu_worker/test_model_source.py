import pytest

from gpu_worker.engine.errors import SetupError
from gpu_worker.model_source import ModelSource


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("org/model", ("org/model", "org/model", None)),
        ("org/model@v2", ("org/model", "org/model", "v2")),
        ("gpt-4o-mini=org/model@refs/pr/1", ("gpt-4o-mini", "org/model", "refs/pr/1")),
    ],
)
def test_spellings(text, expected):
    assert ModelSource.parse(text) == ModelSource(*expected)


def test_a_folder_may_have_the_separators_in_its_name(tmp_path):
    (folder := tmp_path / "lr=3@step9").mkdir()
    assert ModelSource.parse(str(folder)) == ModelSource(str(folder), str(folder))
    assert ModelSource.parse(f"mine={folder}") == ModelSource("mine", str(folder))


@pytest.mark.parametrize("text", ["", "name=", "@main", "a\nb=org/model", "x" * 300])
def test_nonsense_is_refused(text):
    with pytest.raises(SetupError, match="--model should be"):
        ModelSource.parse(text)
