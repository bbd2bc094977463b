"""From a function of tensors to the programs that compute it on a server.

`tracer` runs the function once for given shapes, on tensors without values. Each ATen op becomes
`nodes` by a rule of `rules`, through the constructors of `algebra`, which simplify as they go.
`fusion` then joins steps, and `plan` cuts them into calls, each recorded by `emitter`.
"""
