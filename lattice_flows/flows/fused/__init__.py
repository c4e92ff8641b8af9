"""A site function applied to many sites by a fused kernel, and the kernel of its gradient.

For each site, the kernel gathers the stencil and multiplies it with T in a loop (`taps`). It then runs the very site
function that plain JAX runs, on that product and with the unit matrix in the place of T (`sites`). Written out, T would
make the code several times as long. `sweep` launches the kernels, and tells JAX their derivative.

Here, a name that begins with `d_` is the derivative of the loss with respect to what follows.
"""
