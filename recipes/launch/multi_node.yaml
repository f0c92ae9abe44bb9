# Run on each node, with its zero-based rank N and the address of node 0:
# accelerate launch --config_file recipes/launch/multi_node.yaml \
#   --machine_rank N --main_process_ip ADDRESS dapt/run.py RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16  # total over all nodes
main_process_port: 29500
rdzv_backend: static
same_network: true
