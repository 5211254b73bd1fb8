"""A run that an older release stored goes on under one with more recipe keys."""

import pytest

from meshloom.core import api
from meshloom.core.builtin.float8 import Float8
from meshloom.core.builtin.optimizers import AdamW
from meshloom.core.recipe.changes import check_changes, default_output
from meshloom.core.recipe.schema import Recipe


class _LaterAdamW(AdamW):
    novelty: int = 1


class _LaterFloat8(Float8):
    novelty: int = 1


def _recipe(optimizer, **model):
    values = {
        "model": {"source": "model", **model},
        "data": {"train": "rows.jsonl"},
        "optimizer": optimizer,
    }
    return Recipe.model_validate(values)


def test_a_new_key_at_its_default_changes_neither_the_run_nor_its_folder():
    old, new = _recipe(AdamW()), _recipe(_LaterAdamW())
    assert check_changes(new, old.as_dict()) == []
    assert default_output(new) == default_output(old) != default_output(_recipe(AdamW(eps=1)))


@pytest.mark.parametrize(
    "new", [_recipe(_LaterAdamW(novelty=2)), _recipe(AdamW(), config={"hidden_size": 8})]
)
def test_a_new_key_that_is_set_is_a_change(new):
    with pytest.raises(api.UserError, match="another recipe"):
        check_changes(new, _recipe(AdamW()).as_dict())


def test_a_section_that_is_taken_away_is_a_change():
    with pytest.raises(api.UserError, match=r"model\.vision\.lr: 0\.5 -> null"):
        check_changes(_recipe(AdamW()), _recipe(AdamW(), vision={"lr": 0.5}).as_dict())


def test_a_transform_in_the_list_may_gain_keys_too():
    def listing(*transforms):
        return _recipe(AdamW()).with_values({"transforms": list(transforms)})

    old = listing(Float8(type="float8")).as_dict()
    assert check_changes(listing(_LaterFloat8(type="float8")), old) == []
    with pytest.raises(api.UserError, match=r"transforms\.0\.novelty: null -> 2"):
        check_changes(listing(_LaterFloat8(type="float8", novelty=2)), old)
    with pytest.raises(api.UserError, match=r"transforms\.0\.type: .float8. -> null"):
        check_changes(listing(), old)
    with pytest.raises(api.UserError, match=r"transforms\.0\.type: null -> .float8"):
        check_changes(listing(Float8(type="float8")), listing().as_dict())


def test_the_default_folder_keeps_its_name_in_every_release():
    """With another name, a user's command would start the run again."""
    usual = _recipe({"lr": 0.5})
    assert default_output(usual) == "runs/model-rows-8f827d8d"
    assert default_output(usual.with_values({"data.workers": 2})) == default_output(usual)
    assert default_output(_recipe({"lr": 0.5, "max_grad_norm": None})) != default_output(usual)
