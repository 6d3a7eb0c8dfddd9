import pytest

from jaxfd.io.model import ModelFile


def test_version_1_keeps_the_names_of_later_settings_for_itself(tmp_path):
    path, text = tmp_path / "model.py", "readings, system, missing = 'T', None, 0.5\n"
    path.write_text(text)
    with pytest.warns(UserWarning, match="model_version = 2"):
        assert ModelFile(str(path)).form.missing is None
    path.write_text(text + "model_version = 2")
    assert ModelFile(str(path)).form.missing == 0.5
