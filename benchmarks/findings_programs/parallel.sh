#!/bin/sh
set -e
echo "starting"
python -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 parallel.py "$@"
echo "done"
