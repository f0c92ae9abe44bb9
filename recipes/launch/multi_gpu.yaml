# accelerate launch --config_file recipes/launch/multi_gpu.yaml dapt/run.py RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8  # one per GPU
