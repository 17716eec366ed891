import json
import math
import random
from pathlib import Path

import pytest
import torch

from curate.errors import InputError, SettingError
from curate_train import FP8Format, FP8ScaleManager, FP8TrainingConfig

X = torch.tensor([1.0, -4.0])


def test_with_no_history_a_tensor_fills_its_format():
    scales = FP8ScaleManager()
    assert (scales.rolling_window_size, scales.forward_format, scales.backward_format) == (16, *FP8Format)
    assert scales.get_forward_scale("layer", X) == 448 / 4
    assert scales.get_backward_scale("layer", X) == 57344 / 4
    assert FP8ScaleManager(forward_max_value=240).get_forward_scale("layer", X) == 60
    assert scales.get_forward_scale("layer", 0 * X).isfinite()


@pytest.mark.parametrize("window", [1, 3, 16])
def test_a_scale_follows_the_largest_finite_magnitude_of_its_window(window):
    scales, chance = FP8ScaleManager(window), random.Random(window)
    given = {(name, backward): [] for name in ("a.b", "step") for backward in (False, True)}
    for _ in range(150):
        name, backward = key = chance.choice(list(given))
        value = chance.choice([math.nan, math.inf, *(10 ** chance.uniform(-6, 6) for _ in range(6))])
        scales.update(name, chance.choice([value, torch.tensor(value)]), backward=backward)
        given[key] += [value] if math.isfinite(value) else []
        found = (scales.get_backward_scale if backward else scales.get_forward_scale)(name, X)
        assert float(found) == pytest.approx((57344 if backward else 448) / max(given[key][-window:], default=4))


def test_stored_scales_load_into_a_new_manager():
    stored = json.loads(Path(__file__).with_name("float8_scales_1.json").read_text())
    state = {key: torch.tensor(value) for key, value in stored.items()}
    (scales := FP8ScaleManager(3)).load_state_dict(state)
    assert scales.names == ["layers.0.up"]
    assert (scales.get_forward_scale("layers.0.up", X), scales.get_backward_scale("layers.0.up", X)) == (56, 114688)
    assert {key: value.tolist() for key, value in scales.state_dict().items()} == stored
    with pytest.raises(InputError, match="rolling_window_size=3, not 16"):
        FP8ScaleManager().load_state_dict(state)
    with pytest.raises(InputError, match="newer version"):
        scales.load_state_dict(state | {"format_version": torch.tensor(2)})


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: FP8ScaleManager(0), "FP8ScaleManager: rolling_window_size"),
        (lambda: FP8ScaleManager(forward_format="e3m4"), "one of 'e4m3', 'e5m2'"),
        (lambda: FP8ScaleManager().update("layer", X), "one magnitude"),
        (lambda: FP8ScaleManager().update("layer", -1.0), "one magnitude"),
        (lambda: FP8ScaleManager().update(3, 1.0), "a layer's name"),
        (lambda: FP8ScaleManager().get_forward_scale("layer", [1.0]), "for a tensor"),
        (lambda: FP8TrainingConfig(backward_format="E4M3"), "backward_max_value must be at most 448 in E4M3"),
        (lambda: FP8TrainingConfig(forward_max_value=math.nan), "forward_max_value"),
        (lambda: FP8TrainingConfig(forward_format="e5m2"), "cannot both be e5m2"),
        (lambda: FP8TrainingConfig(margin=0.5), "margin"),
        (lambda: FP8TrainingConfig(exclude_modules="down_proj"), "a list of names"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(SettingError, match=message):
        mistake()
