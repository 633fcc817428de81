# A replica of the fleet on loopback. Its folders start at the working directory.
model_repository: ../models
forget_file: ../models/.forget
slow_ms: 250

gpu_cache_gb: 0.05
cpu_cache_gb: 0.1
ssd_cache_gb: 0.5
ssd_cache_dir: ssd
