"""Watches a training from inside its process, by its optimizers."""

# The library's module, and our function that hooks it.
HOOKS = (
    ("torch.optim.optimizer", "loop.weights:hook_torch"),
    ("keras.src.optimizers.base_optimizer", "loop.keras:hook"),
)
