"""How good the answers are on labelled requests: `duoscore eval` and `duoscore calibrate`."""
