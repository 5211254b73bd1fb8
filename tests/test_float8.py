"""The float8 transform. `nox -s float8` installs torchao, which slows every import of a model."""

import functools

import pytest

import support
from meshloom.core import api, export

pytestmark = pytest.mark.exhaustive

WIDE = (
    "model.config={hidden_size: 128, intermediate_size: 128, num_hidden_layers: 1, "
    "num_attention_heads: 2}"
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    pytest.importorskip("torchao", reason="`nox -s float8` installs torchao")

    @functools.cache
    def train(*keys):
        return support.train(
            support.tiny_recipe(tmp_path_factory.mktemp("run"), *support.SGD, *keys)
        )

    return train


def test_float8_rounds_the_products_and_little_else(run):
    found = run(WIDE, "transforms=[{type: float8, emulate: true}]")
    gradients, exact = support.first_gradients(found), support.first_gradients(run(WIDE))
    errors = [support.relative_error(gradients[name], exact[name]) for name in exact]
    assert 1e-2 < max(errors) < 0.2
    assert support.values_of(found) == pytest.approx(support.values_of(run(WIDE)), rel=1e-2)
    export(found, verify=True)


def test_float8_refuses_a_model_that_it_would_not_change(run):
    with pytest.raises(api.UserError, match="multiples of 128"):
        run("transforms=[{type: float8}]")


@pytest.mark.requires(kind="cuda")
def test_float8_on_a_gpu(run):
    keys = WIDE, "train.accelerator=cuda", "train.precision=bf16-mixed"
    found = run(*keys, "transforms=[{type: float8}]")
    assert support.values_of(found) == pytest.approx(support.values_of(run(*keys)), rel=2e-2)
