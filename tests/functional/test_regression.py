import torch
from torch.testing import assert_close

from lightning_rl.functional.regression import ridge


def test_exact_weights_are_found_and_noise_is_not_fitted():
    torch.manual_seed(0)
    features, weights = torch.randn(40, 20).double(), torch.randn(20).double()
    assert_close(ridge(features, features @ weights), weights, atol=1e-5, rtol=0)
    noise = torch.randn(40).double()
    assert ridge(features, noise).norm() < 0.3 * torch.linalg.lstsq(features, noise[:, None]).solution.norm()


def test_repeated_features_empty_features_and_a_single_row_give_finite_weights():
    column = torch.arange(1.0, 6.0)[:, None]
    assert_close(ridge(column.expand(5, 2), 4 * column[:, 0]).float(), torch.tensor([2.0, 2.0]))
    assert ridge(torch.zeros(5, 2), column[:, 0]).tolist() == [0, 0]
    assert ridge(torch.ones(1, 3), torch.ones(1)).isfinite().all()
