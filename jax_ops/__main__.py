from jax_ops.diagnostics import report

print(report())
