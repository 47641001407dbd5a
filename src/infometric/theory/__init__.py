"""How much each estimator of the Fisher varies: closed forms, bounds and advice.

The source is Soen and Sun, "On the Variance of the Fisher Information for Deep Learning" (NeurIPS 2021). Its
results are for one input; here they are extended to data sets, to several positions and to `Probe`.

At each position the label ``y`` has an exponential family, ``p(y) ~ exp(t(y) . h - A(h))``, whose natural
parameter ``h`` the model computes. The notation, for P parameters and a statistic ``t`` of size C:

    delta = t(y) - E[t]     the residual of a label, of size C
    I = Cov(delta)          the Fisher of the natural parameter, C x C
    J, H                    the Jacobian (C x P) and the Hessians (C x P x P) of h in the parameters
    F = J^T I J             the Fisher of the parameters, P x P

The paper compares two unbiased estimators of ``F``, each a mean over N labels drawn from the model:

    Score               F1 = mean of s s^T, where s = J^T delta is the gradient of the log-likelihood
    NegativeHessian     F2 = F - mean of delta . H
"""
