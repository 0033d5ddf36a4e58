"""The model in which tests and benchmarks put a GPyTorch kernel."""

from typing import Any

from torch import Tensor


def exact_gp(kernel: Any, x: Tensor, y: Tensor, noise: float = 0.01) -> Any:
    """GPyTorch's model with this kernel, and a mean of zero."""
    import gpytorch

    class Model(gpytorch.models.ExactGP):  # type: ignore[misc]
        def forward(self, x: Tensor) -> Any:
            return gpytorch.distributions.MultivariateNormal(0 * x[..., 0], self.kernel(x))

    model = Model(x, y, gpytorch.likelihoods.GaussianLikelihood().initialize(noise=noise))
    model.kernel = kernel
    return model.to(x)
