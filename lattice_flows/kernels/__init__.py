"""Fused kernels: JAX functions of one site, compiled into a loop in which a site never leaves the registers.

XLA runs a site function as dozens of passes over memory. Here it is taken apart into single operations instead:

    a JAX function ──unrolling──▶ numbers ──program──▶ instructions ─┬─ llvm ─▶ cpu     machine code, called by XLA
                                                                     └────────▶ gpu     a Pallas kernel

A kernel is written for one field. It runs on many at once, which lie in the *lanes* of a CPU's vector registers or in
the threads of a GPU. No formula of the physics is written here, and none is written twice.
"""
