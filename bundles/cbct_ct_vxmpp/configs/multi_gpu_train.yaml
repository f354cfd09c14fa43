# DistributedDataParallel, as an overlay on train.yaml. batch_size is each process's own.
#   torchrun --standalone --nproc_per_node 4 -m monai.bundle run training \
#       --config_file "['configs/train.yaml', 'configs/multi_gpu_train.yaml']"
train::trainer::distributed: true
