"""A run that an older release stored goes on under one with more recipe keys."""

import pytest

from meshloom.core import api
from meshloom.core.builtin.optimizers import AdamW
from meshloom.core.recipe.changes import check_changes, default_output
from meshloom.core.recipe.schema import Recipe


class _LaterAdamW(AdamW):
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
    assert check_changes(new, old.as_dict(), has_moved=False) == []
    assert default_output(new) == default_output(old) != default_output(_recipe(AdamW(eps=1)))


@pytest.mark.parametrize(
    "new", [_recipe(_LaterAdamW(novelty=2)), _recipe(AdamW(), config={"hidden_size": 8})]
)
def test_a_new_key_that_is_set_is_a_change(new):
    with pytest.raises(api.UserError, match="another recipe"):
        check_changes(new, _recipe(AdamW()).as_dict(), has_moved=False)
