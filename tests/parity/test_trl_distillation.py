import pytest
import torch

from curate_train import DistillationKLLoss

pytest.importorskip("trl")
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("reverse", [False, True])
def test_the_kl_is_that_of_trls_gkd_times_the_squared_temperature(reverse):
    from trl.experimental.gkd import GKDTrainer

    student, teacher = torch.randn(2, 3, 5, 11, generator=torch.Generator().manual_seed(0))
    student, mask = student.clone().requires_grad_(), torch.arange(15).view(3, 5) % 4 > 0
    ours = DistillationKLLoss(3.0, reverse=reverse)(student, teacher, mask)
    theirs = 9 * GKDTrainer.generalized_jsd_loss(student, teacher, torch.where(mask, 1, -100), int(reverse), 3.0)
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, student)) for loss in (ours, theirs)))
