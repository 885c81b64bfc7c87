"""Observes the parameters that a program really has, and gives it a trial's values in the form that it takes.

`config.py` records the values, and `swept.py` looks for evidence that a trial's were ignored. The other files hook
one parser or library each.
"""

# The library's module, and our function that hooks it.
HOOKS = (
    ("argparse", "parameters.argparse:hook"),
    ("jsonargparse._core", "parameters.argparse:hook_jsonargparse"),
    ("transformers.hf_argparser", "parameters.argparse:hook_transformers"),
    ("tyro._cli", "parameters.tyro:hook"),
    ("hydra._internal.hydra", "parameters.hydra:hook"),
    ("transformers.training_args", "parameters.libraries:hook_training_arguments"),
    ("transformers.trainer", "parameters.libraries:hook_trainer"),
    ("lightning.pytorch.trainer.trainer", "parameters.libraries:hook_lightning"),
    ("pytorch_lightning.trainer.trainer", "parameters.libraries:hook_lightning"),
    ("wandb.sdk.wandb_config", "parameters.libraries:hook_wandb"),
    ("mlflow", "parameters.libraries:hook_mlflow"),
)
