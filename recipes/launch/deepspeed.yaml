# accelerate launch --config_file recipes/launch/deepspeed.yaml dapt/run.py RECIPE
# Batch size, gradient clipping and mixed precision come from the recipe.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 8  # one per GPU
deepspeed_config:
  zero_stage: 2  # or 1
