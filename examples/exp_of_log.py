from untranspose.rewrite import op, rule


@rule(op.Exp(op.Log(op.Sigmoid("x"))))
def exp_of_log_sigmoid(m, build):
    """exp(log(sigmoid(x))) is sigmoid(x)."""
    return build.Sigmoid(m["x"])
