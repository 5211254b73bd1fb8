"""The source's processor files stay as they are, unless the run has other settings."""

import json

from transformers.image_processing_base import ImageProcessingMixin

from meshloom.core.utils.files import write_processor_files

SETTINGS = {"patch_size": 14, "do_resize": True}


def test_a_file_that_has_the_runs_settings_is_not_written(tmp_path):
    file, content = tmp_path / "preprocessor_config.json", json.dumps({**SETTINGS, "other": 1})
    file.write_text(content)
    write_processor_files(tmp_path, {file.name: {**SETTINGS, "processor_class": "Some"}})
    assert file.read_text() == content


def test_an_override_reaches_the_file_that_transformers_prefers(tmp_path):
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": SETTINGS}))
    write_processor_files(tmp_path, {"preprocessor_config.json": {**SETTINGS, "do_resize": False}})
    found, _ = ImageProcessingMixin.get_image_processor_dict(tmp_path)
    assert (found["patch_size"], found["do_resize"]) == (14, False)
