"""Running jobs, sweeps and workers from Hydra's configuration."""
