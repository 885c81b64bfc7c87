"""Watches a training from inside its process, by its optimizers. `findings/` judges what this reports.

`torch.py` has the hooks, and `steps.py` makes curves of what they see. `weights.py`, `replicas.py`, `memory.py` and
`trainings.py` each look at one more thing. None may change a result, make a GPU wait, or be traced by
`torch.compile`.
"""

# The library's module, and our function that hooks it.
HOOKS = (
    ("torch", "loop.torch:hook"),
    ("torch._dynamo", "loop.torch:hide_from_compiler"),
    ("torch.distributed.fsdp.fully_sharded_data_parallel", "loop.torch:hook_fsdp"),
    ("torch.distributed.fsdp._fully_shard._fsdp_state", "loop.torch:hook_fully_shard"),
    ("torch.multiprocessing.spawn", "failures:hook_spawn"),
    ("keras.src.optimizers.base_optimizer", "loop.keras:hook"),
)
