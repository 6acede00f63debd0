# One process.
mode: none
