"""One Markov chain for every prior: blocked Gibbs sweeps, with splits and merges between them."""
