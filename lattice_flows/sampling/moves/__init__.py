"""The moves of a Markov chain. Each leaves exp(−S) invariant, and has the interface of `base.Move`."""
