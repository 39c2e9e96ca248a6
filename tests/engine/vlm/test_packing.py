"""mlx-vlm's architectures in packed passes."""

import pytest

from qmlxd.engine.engine import MlxEngine
from qmlxd.settings.settings import Settings
from tests.support.engine.packing import check_packing
from tools.synthetic import vlm_models


@pytest.mark.parametrize("family", vlm_models.FAMILIES)
def test_every_architecture_packs_exactly_beside_a_neighbour_full_of_nan(model_of, family):
    check_packing(MlxEngine(model_of(family), Settings()))
